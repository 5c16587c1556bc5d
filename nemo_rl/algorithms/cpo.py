"""Contrastive preference optimization (Xu et al. 2024, arXiv:2401.08417). It needs no reference.

r    = beta log pi, summed over a completion
loss = -log sigmoid(r_chosen - r_rejected - margin) + nll_weight * the cross-entropy of the chosen completions
"""

from typing import ClassVar

from torch import Tensor

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.preference import logistic, standing
from nemo_rl.algorithms.settings import CPOSettings, SimPOSettings
from nemo_rl.settings import Settings
from nemo_rl.types.batch import Batch
from nemo_rl.types.policy import Output


class CPO(Algorithm):
    Settings: ClassVar[type[Settings]] = CPOSettings
    answers = "paired"
    defaults: ClassVar = {"optim": {"lr": 1e-6}}

    def prepare(self, batch: Batch) -> Batch:
        chosen = batch["rewards"].float()
        return batch.add(nll_weights=chosen / (chosen * batch.lengths).sum())

    def rewards(self, batch: Batch, logprobs: Tensor) -> Tensor:
        return self.settings.beta * batch.row_sum(logprobs)

    def combine(self, batch: Batch, lead: Tensor, nll: Tensor) -> Tensor:
        s = self.settings
        return batch.row_mean(logistic(lead - s.margin, s.label_smoothing)) + s.nll_weight * nll

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        rewards = self.rewards(batch, output["logprobs"])
        chosen, rejected = batch.sides(rewards)
        nll = -(batch["nll_weights"] * batch.row_sum(output["logprobs"])).sum()
        return self.combine(batch, chosen - rejected, nll), standing(batch, rewards) | {"nll": nll}


class SimPO(CPO):
    """Simple preference optimization (Meng et al. 2024, arXiv:2405.14734): r is averaged over a completion."""

    Settings = SimPOSettings

    def rewards(self, batch: Batch, logprobs: Tensor) -> Tensor:
        return self.settings.beta * batch.row_average(logprobs)
