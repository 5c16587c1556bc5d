"""Running a batch through Megatron's pipeline schedule, as this replica's micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl.engine.model.stage import MicroBatch, Stage
from nemo_rl.engine.train import packing
from nemo_rl.models.spec import MemoryChoice
from nemo_rl.types.batch import Batch
from nemo_rl.types.context import Timer
from nemo_rl.types.episode import Episode


class Scheduled(NamedTuple):
    rows: list[int]  # of the batch. With none it is a filler, which keeps its replica in step with the others.
    micro_batch: MicroBatch


Read = Callable[[list[int], dict[str, Tensor]], tuple[Tensor, Any]]
"""On the last stage, takes a micro-batch's rows and outputs, and gives its loss and a result."""

_FILLER = Episode.of([0], [0])


class Schedule:
    def __init__(self, stage: Stage, wrapped: Any, memory: MemoryChoice, timer: Timer) -> None:
        """`wrapped` is the stage in Megatron's data-parallel wrapper."""
        self._stage, self._wrapped, self.memory, self._timer = stage, wrapped, memory, timer
        self._topology = stage.topology
        self._reused: dict[tuple[Episode, ...], tuple[packing.Plan, list[Scheduled]]] | None = None

    def change_memory(self, memory: MemoryChoice) -> None:
        self.memory = memory
        if self._reused:
            self._reused.clear()

    @contextmanager
    def reusing(self) -> Iterator[None]:
        self._reused = {}
        try:
            yield
        finally:
            self._reused = None

    def plan(self, batch: Batch) -> tuple[packing.Plan, list[Scheduled]]:
        """The plan for all replicas, and the micro-batches of this one."""
        key, replicas = tuple(batch.episodes), self._topology.data
        if self._reused and key in self._reused:
            return self._reused[key]
        plan = packing.plan(batch.episodes, self.memory.max_tokens, replicas.size, self._topology.pipeline.size)
        own = [Scheduled(rows, self._pack([batch.episodes[row] for row in rows])) for rows in plan[replicas.rank]]
        if self._reused is not None:
            self._reused[key] = plan, own
        return plan, own

    def _pack(self, episodes: list[Episode]) -> MicroBatch:
        episodes, upload = episodes or [_FILLER], self._stage.kernels.upload
        multiple = self._topology.tensor.size if self._topology.sequence_parallel else 1
        packed, logit_indices = packing.pack(episodes, multiple)
        return MicroBatch(
            tokens=upload(packed.tokens),
            positions=upload(packed.positions),
            attend=self._stage.attention_over(packed),
            logit_indices=upload(logit_indices),
            labels=upload(np.concatenate([episode.labels for episode in episodes])),
            recomputed_layers=self.memory.recomputed_layers,
            reused=self._reused is not None,
        )

    def outputs(self, scheduled: list[Scheduled]) -> list[tuple[list[int], dict[str, Tensor]]]:
        """On the last stage: the rows and the outputs of each micro-batch that has any rows."""
        return self.run(scheduled, lambda rows, values: (self._zero(), (rows, values)))

    def run(self, scheduled: list[Scheduled], read: Read) -> list[Any]:
        """With a backward pass and the reduction of its gradients, if those are enabled. Gives `read`'s results."""
        training = torch.is_grad_enabled()

        def forward(queue: Iterator[Scheduled], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            rows, micro_batch = next(queue)
            with self._timer("forward") if training else nullcontext():
                output, result = model(micro_batch), None
                if isinstance(output, dict):
                    output, result = read(rows, output) if rows else (0 * sum(x.sum() for x in output.values()), None)
            return output, lambda loss: (loss, self._zero(torch.int32), result)

        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(scheduled),
            model=[self._wrapped],
            num_microbatches=len(scheduled),
            seq_length=self._topology.tensor.size,  # unused, since stages tell each other their shapes
            micro_batch_size=1,
            forward_only=not training,
        )
        return [result for result in results if result is not None]

    def _zero(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros((), dtype=dtype, device=self._topology.device)
