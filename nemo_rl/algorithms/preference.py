"""What the algorithms that learn from preferences share."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.models.spec import ModelSpec
from nemo_rl.rollout.experience import make_experience
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode


def logistic(margin: Tensor, smoothing: float = 0.0) -> Tensor:
    """The Bradley-Terry loss, where a label is wrong with the probability `smoothing`."""
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def standing(batch: Batch, rewards: Tensor) -> dict[str, Tensor]:
    """Metrics of the pairs, from each completion's reward. A tie is half right."""
    chosen, rejected = batch.sides(rewards.detach())
    values = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
    values["accuracy"] = ((chosen - rejected).sign() + 1) / 2
    return {name: batch.row_mean(x) for name, x in values.items()}


class Referenced(Algorithm):
    """`loss` can count on the column `reference`: the starting model's log-prob of each whole completion.

    It is computed when a row is first seen, and kept in the checkpoints.
    """

    defaults: ClassVar = {"optim": {"lr": 1e-6}}
    stands_alone = False

    def model_spec(self) -> ModelSpec:
        return super().model_spec().changed(reference=True)

    def setup(self, stage: str) -> None:
        self.memo["reference"] = torch.full((self.data.statistics.stored, 2), torch.inf, device="cpu")  # until known

    def experience(self, episodes: Sequence[Episode]) -> Batch:
        batch = make_experience(episodes)
        if episodes[0].row < 0:  # held out, and so scored only once anyway
            return batch.add(reference=self.starting_logprobs(episodes))
        known, rows, sides = self.memo["reference"], batch["group"], batch["rewards"].long()
        if (new := known[rows, sides].isposinf()).any():
            unseen = [episode for episode, wanted in zip(episodes, new.tolist(), strict=True) if wanted]
            known[rows[new], sides[new]] = self.starting_logprobs(unseen)
        return batch.add(reference=known[rows, sides])

    def starting_logprobs(self, episodes: Sequence[Episode]) -> Tensor:
        return make_experience(episodes, reference=self.policy).exact_row_sums_of("reference_logprobs")
