"""Group sequence policy optimization (Zheng et al. 2025, arXiv:2507.18071).

    s    = exp(the mean over a completion of log pi - log pi_old)
    loss = -w min(s A, clip(s) A), averaged over a completion and then over completions

A whole completion is clipped or not. Its ratio stays far nearer to 1 than a token's, so the clip is far narrower.
"""

from torch import Tensor

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.algorithms.online import clipped
from nemo_rl.algorithms.settings import GSPOSettings
from nemo_rl.types.batch import Batch
from nemo_rl.types.policy import Output


class GSPO(GRPO):
    Settings = GSPOSettings

    def objective(self, batch: Batch, output: Output) -> tuple[Tensor, Tensor]:
        s, change = self.settings, batch.row_average(output["logprobs"] - batch["old_logprobs"]).exp()
        return clipped(change[:, None], self.corrected_advantages(batch), s.clip, s.clip_high or s.clip)

    def average(self, batch: Batch, losses: Tensor) -> Tensor:
        return batch.row_mean(batch.row_average(losses))
