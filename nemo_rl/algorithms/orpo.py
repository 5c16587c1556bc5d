"""Odds ratio preference optimization (Hong et al. 2024, arXiv:2403.07691). It needs no reference.

    r    = log(p / (1 - p)), where log p is log pi averaged over a completion
    loss = the cross-entropy of the chosen completions - beta log sigmoid(r_chosen - r_rejected)

The cross-entropy leaves out the prompt.
"""

from torch import Tensor

from nemo_rl.algorithms.cpo import CPO
from nemo_rl.algorithms.preference import logistic
from nemo_rl.algorithms.settings import ORPOSettings
from nemo_rl.types.batch import Batch

_LEAST_DOUBT = 1e-7  # fp32 rounds a likelier completion to certainty, whose odds are infinite


class ORPO(CPO):
    Settings = ORPOSettings

    def rewards(self, batch: Batch, logprobs: Tensor) -> Tensor:
        mean = batch.row_average(logprobs).clamp(max=-_LEAST_DOUBT)
        return mean - (-mean.expm1()).log()

    def combine(self, batch: Batch, lead: Tensor, nll: Tensor) -> Tensor:
        return nll + self.settings.beta * batch.row_mean(logistic(lead))
