"""The one `make_experience` that all episodes go through."""

from collections.abc import Sequence

import numpy as np
import torch

from nemo_rl.types.batch import Batch, Ragged
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Policy


def make_experience(
    episodes: Sequence[Episode], minibatches: int = 1, scorers: Sequence[Policy] = (), reference: Policy | None = None
) -> Batch:
    """A batch with the columns that losses need. Offline and online episodes both come through here.

    `rewards` and `group` are [B]. Rollouts have `sampler_logprobs`, which is [B, A]. Each scorer's
    output is added as `old_<name>`, and the starting model's log-probs as `reference_logprobs`.
    Scoring runs on the minibatches that will be trained, so they can share their frozen layers.
    """
    batch = Batch.of(episodes).add(
        rewards=torch.tensor([episode.reward or 0.0 for episode in episodes], dtype=torch.float64, device="cpu"),
        group=torch.tensor([episode.row for episode in episodes], device="cpu"),
    )
    if episodes[0].sampler_logprobs is not None:
        batch = batch.add(sampler_logprobs=Ragged(np.asarray(episode.sampler_logprobs) for episode in episodes))
    parts = batch.split(minibatches) if scorers or reference else []
    for scorer in scorers:
        batch = batch.add(**{f"old_{name}": column for name, column in scorer.score(parts).columns.items()})
    if reference:
        batch = batch.add(reference_logprobs=reference.score(parts, reference=True).columns["logprobs"])
    return batch
