"""The contract between an algorithm and the engine.

Every rank calls each method with the same arguments and gets the same result, so an algorithm is
written as if the whole batch sat on one device.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from torch import Tensor

from nemo_rl.types.batch import Batch
from nemo_rl.types.ranks import Replicas
from nemo_rl.types.sampler import CacheDemand, FinalStates, Sampler, Sampling


class Output(dict[str, Tensor]):
    """Numbers for each trained token of a micro-batch, all [B, A] in fp32 with zeros for padding.

    `logprobs`; `entropy` if asked for; each head under its name, a vocabulary or tied head being read
    at the label; and `<name>_logprobs` for a head that asks for them.
    With a teacher, a loss gets `divergence` in the place of `logprobs`.
    """


type Loss = Callable[[Batch, Output], tuple[Tensor, dict[str, Tensor]]]
"""Gives a micro-batch's terms of the loss and of any metrics, which are summed over the update."""


class Policy(Protocol):
    @property
    def replicas(self) -> Replicas:
        """The copies of the model that decode, each on its own."""

    @property
    def updates(self) -> int:
        """The optimizer steps that it has taken."""

    def decoding(self, sampling: Sampling, demand: CacheDemand) -> AbstractContextManager[Sampler]:
        """The sampler of this rank's replica. Its KV cache lasts while this is open."""

    def score(self, minibatches: Sequence[Batch], reference: bool = False) -> Batch:
        """All their episodes in order, with the `Output` as columns. With `reference` it is the starting model's.

        A skipped episode gets zeros.
        """

    def update(self, batch: Batch, loss: Loss, lr: float, head_lr: float | None = None) -> dict[str, float]:
        """One optimizer step, skipped if `loss` or `grad_norm` in the metrics that it returns is not finite."""

    def evaluate(self, batch: Batch, loss: Loss) -> dict[str, float]:
        """The loss and its metrics, with no update."""

    def average(self, batch: Batch, function: Callable[[FinalStates], Tensor], every: int) -> np.ndarray:
        """The mean of a function from N states to [N, K], over one in `every` state of each episode."""

    def measure_head_inputs(self, batch: Batch) -> None:
        """Fix the statistics by which scaled and tied heads normalize hidden states and output embeddings."""

    def largest_weight(self) -> float:
        """The largest absolute value among the trained weights, or NaN if one is."""

    def move_targets(self, fraction: float) -> None:
        """Move each target head towards its trained head by this fraction of the distance."""

    def reusing(self) -> AbstractContextManager[None]:
        """While open, batches of the same episodes are packed once and run the frozen layers once."""
