"""REINFORCE with a leave-one-out baseline (Ahmadian et al. 2024, arXiv:2402.14740).

    A = reward - the mean reward of the other completions in the group = n / (n - 1) (reward - the mean of all n)

The rest is GRPO's, whose gradient is REINFORCE's when a step has one update. Unlike the paper, the
KL penalty is a term of the loss and not of the reward.
"""

from torch import Tensor

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.algorithms.settings import UnscaledSettings


class RLOO(GRPO):
    Settings = UnscaledSettings

    def advantages(self, rewards: Tensor) -> Tensor:
        return super().advantages(rewards) * len(rewards) / (len(rewards) - 1)
