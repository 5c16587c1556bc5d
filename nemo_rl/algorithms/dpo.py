"""Direct preference optimization (Rafailov et al. 2023, arXiv:2305.18290).

    h    = log pi - log pi_ref, summed over a completion
    loss = -log sigmoid(beta (h_chosen - h_rejected))

Label smoothing makes it conservative DPO: each label is taken to be wrong with that probability.
"""

from typing import ClassVar

from torch import Tensor

from nemo_rl.algorithms.preference import Referenced, logistic, standing
from nemo_rl.algorithms.settings import DPOSettings, IPOSettings
from nemo_rl.types.batch import Batch
from nemo_rl.types.policy import Output


class DPO(Referenced):
    Settings: ClassVar[type[IPOSettings]] = DPOSettings
    answers = "paired"

    def pair_loss(self, batch: Batch, shifts: Tensor) -> Tensor:
        chosen, rejected = batch.sides(shifts)
        return logistic(self.settings.beta * (chosen - rejected), self.settings.label_smoothing)

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        shifts = batch.exact_row_sum(output["logprobs"]) - batch["reference"]
        return batch.row_mean(self.pair_loss(batch, shifts)), standing(batch, self.settings.beta * shifts)


class IPO(DPO):
    """Identity preference optimization (Azar et al. 2023, arXiv:2310.12036), with h averaged over a completion.

    loss = (h_chosen - h_rejected - 1 / (2 beta))^2
    """

    Settings = IPOSettings

    def pair_loss(self, batch: Batch, shifts: Tensor) -> Tensor:
        chosen, rejected = batch.sides(shifts / batch.lengths)
        return (chosen - rejected - 1 / (2 * self.settings.beta)) ** 2
