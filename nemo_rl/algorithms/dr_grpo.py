"""GRPO done right (Liu et al. 2025, arXiv:2503.20783).

    A    = reward - the group's mean
    loss = GRPO's, summed over a completion and divided by the constant `generation.max_new_tokens`

Neither a group's spread nor a step's lengths then change the weight of a token.
"""

from torch import Tensor

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.algorithms.settings import UnscaledSettings
from nemo_rl.types.batch import Batch


class DrGRPO(GRPO):
    Settings = UnscaledSettings

    def average(self, batch: Batch, losses: Tensor) -> Tensor:
        return batch.row_mean(batch.row_sum(losses)) / self.generation.max_new_tokens
