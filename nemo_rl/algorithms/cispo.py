"""Clipped importance sampling policy optimization (MiniMax 2025, arXiv:2506.13585).

    loss = -w clip(ratio) A log pi, with no gradient through the ratio

The clip bounds a token's weight, where PPO's removes its gradient. By default the ratio has only an upper bound.
"""

from torch import Tensor

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.algorithms.online import ratio
from nemo_rl.algorithms.settings import CISPOSettings
from nemo_rl.types.batch import Batch
from nemo_rl.types.policy import Output


class CISPO(GRPO):
    Settings = CISPOSettings

    def objective(self, batch: Batch, output: Output) -> tuple[Tensor, Tensor]:
        s, change = self.settings, ratio(batch, output).detach()
        weight = change.clamp(1 - s.clip, 1 + (s.clip_high or s.clip))
        return -weight * self.corrected_advantages(batch) * output["logprobs"], (weight != change).float()
