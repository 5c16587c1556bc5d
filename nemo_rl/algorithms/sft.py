"""Supervised fine-tuning.

    loss = the cross-entropy of the completions' tokens

Every token of a step counts the same, however the step is split.
"""

from typing import ClassVar

from torch import Tensor

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.types.batch import Batch
from nemo_rl.types.policy import Output


class SFT(Algorithm):
    answers = "plain"
    defaults: ClassVar = {"optim": {"lr": 2e-5}}

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        return -batch.token_mean(output["logprobs"]), {}
