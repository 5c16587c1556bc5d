"""Kahneman-Tversky optimization (Ethayarajh et al. 2024, arXiv:2402.01306), from completions labelled good or bad.

    h    = log pi - log pi_ref, summed over a completion
    z    = the mean h of mismatched completions, at least 0, with no gradient
    loss = desirable_weight * sigmoid(-beta (h - z)), or undesirable_weight * sigmoid(beta (h - z))

Each prompt is mismatched with the completion of the row before it in the whole step. With one row, z is 0.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from nemo_rl.algorithms.preference import Referenced
from nemo_rl.algorithms.settings import KTOSettings
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Output


class KTO(Referenced):
    Settings = KTOSettings
    settings: KTOSettings
    answers = "labelled"

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.data.statistics.size and self.data.statistics.reward_mean in (0, 1):
            self.warn("flat", f"every training label is {bool(self.data.statistics.reward_mean)}")

    def experience(self, episodes: Sequence[Episode]) -> Batch:
        batch, crossed = super().experience(episodes), mismatched(episodes, self.context_length)
        return batch.add(mismatched_reference=self.starting_logprobs(crossed)) if crossed else batch

    def prepare(self, batch: Batch) -> Batch:
        shifts = torch.zeros(len(batch), device="cpu")
        if crossed := mismatched(batch.episodes, self.context_length):
            logprobs = self.policy.score([Batch.of(crossed)]).exact_row_sums_of("logprobs")
            shifts = logprobs - batch["mismatched_reference"]
        return batch.add(baseline=shifts.mean().clamp(min=0).expand(len(batch)))

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        s, good = self.settings, batch["rewards"] > 0
        shifts = batch.exact_row_sum(output["logprobs"]) - batch["reference"]
        gains = s.beta * torch.where(good, shifts - batch["baseline"], batch["baseline"] - shifts)
        losses = torch.where(good, s.desirable_weight, s.undesirable_weight) * (-gains).sigmoid()
        metrics = {"kl": batch["baseline"], "margin": gains, "accuracy": (gains.sign() + 1) / 2}
        return batch.row_mean(losses), {name: batch.row_mean(values) for name, values in metrics.items()}


def mismatched(episodes: Sequence[Episode], context: int) -> list[Episode]:
    """For each episode, its prompt with a completion of the row before, truncated to the model's positions."""
    rows = [list(group) for _, group in groupby(episodes, lambda episode: episode.row)]
    crossed = []
    for own, before in zip(rows, [rows[-1], *rows], strict=False) if len(rows) > 1 else ():
        for number, episode in enumerate(own):
            other = before[number % len(before)]
            prompt, start = episode.prompt, len(other.prompt)
            answer = slice(start, other.starts[0] if other.starts else None)
            tokens = np.concatenate([prompt, other.tokens[answer]])[:context]
            loss_mask = np.concatenate([np.zeros(len(prompt), bool), other.loss_mask[answer]])[:context]
            end = np.flatnonzero(loss_mask)[-1] + 1
            crossed.append(Episode(tokens[:end], loss_mask[:end]))
    return crossed
