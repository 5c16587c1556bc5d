"""Running a batch through Megatron's pipeline schedule, as this replica's micro-batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl.engine.model.stage import MicroBatch, Stage
from nemo_rl.engine.parallel.context import LabelShard
from nemo_rl.engine.train import packing, routes
from nemo_rl.models.spec import MemoryChoice
from nemo_rl.types.batch import Batch
from nemo_rl.types.context import Timer
from nemo_rl.types.episode import Episode


class Scheduled(NamedTuple):
    rows: list[int]  # of the batch. With none it is a filler, which keeps its replica in step with the others.
    micro_batch: MicroBatch


type Read = Callable[[list[int], dict[str, Tensor]], tuple[Tensor, Any]]
"""On the last stage, takes a micro-batch's rows and outputs, and gives its loss and a result."""

_FILLER = Episode.of([0], [0])


class Schedule:
    def __init__(
        self,
        stage: Stage,
        wrapped: Any,
        memory: MemoryChoice,
        timer: Timer,
        attention_cost: float,
        sampled_routes: Mapping[int, np.ndarray],
    ) -> None:
        """`wrapped` is the stage in Megatron's data-parallel wrapper."""
        self._attention_cost, self._sampled_routes = attention_cost, sampled_routes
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
        layout = self._topology.layout
        multiple = layout.pipeline if layout.virtual_pipeline > 1 else 1
        plan = packing.plan(key, self._max_tokens, replicas.size, layout.pipeline, self._attention_cost, multiple)
        known = routes.fetch(self._stage, self._sampled_routes, key, plan)
        own = [
            Scheduled(rows, self._pack([key[row] for row in rows], [known.get(row) for row in rows]))
            for rows in plan[replicas.rank]
        ]
        if self._reused is not None:
            self._reused[key] = plan, own
        return plan, own

    @property
    def _max_tokens(self) -> int:
        """Of a micro-batch, over all context ranks."""
        return self.memory.max_tokens * self._topology.context.size

    def metrics(self, batch: Batch, plan: packing.Plan) -> dict[str, float]:
        return packing.metrics(batch.episodes, plan, self._max_tokens, self._attention_cost)

    def _pack(self, episodes: list[Episode], sampled_routes: list[np.ndarray | None]) -> MicroBatch:
        episodes, upload, ranks = episodes or [_FILLER], self._stage.kernels.upload, self._topology.context
        packed = packing.pack(
            episodes, ranks.size * (self._topology.tensor.size if self._topology.sequence_parallel else 1)
        )
        shard = LabelShard(packed.logit_indices, ranks, upload)
        return MicroBatch(
            tokens=upload(packed.sequence.tokens[ranks.rank :: ranks.size]),
            positions=upload(packed.sequence.positions[ranks.rank :: ranks.size]),
            mixing=self._stage.mixing_over(packed.sequence),
            logit_indices=upload(packed.logit_indices[shard.own] // ranks.size),
            labels=upload(np.concatenate([episode.labels for episode in episodes])[shard.own]),
            label_shard=shard,
            routing=routes.routing_of(self._stage, packed, sampled_routes),
            recomputed_layers=self.memory.recomputed_layers,
            frozen_outputs=None if self._reused is None else {},
        )

    def outputs(self, scheduled: list[Scheduled]) -> list[tuple[list[int], dict[str, Tensor]]]:
        """On the last stage: the rows and the outputs of each micro-batch that has any rows."""
        return self.run(scheduled, lambda rows, values: (self._zero(), (rows, values)))

    def run(self, scheduled: list[Scheduled], read: Read) -> list[Any]:
        """With a backward pass and the reduction of its gradients, if those are enabled. Gives `read`'s results."""
        training, topology, chunks = torch.is_grad_enabled(), self._topology, len(self._stage.chunks)
        if training:
            rows, last = scheduled[-1]
            scheduled = [*scheduled[:-1], Scheduled(rows, replace(last, after_backward=self._wrapped.reduce_from))]
        longest = max(len(micro_batch.tokens) for _, micro_batch in scheduled)

        def forward(queue: Iterator[tuple[Scheduled, int]], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            (rows, micro_batch), chunk = next(queue)
            with self._timer("forward") if training else nullcontext():
                output, result = model(micro_batch, chunk), None
                if isinstance(output, dict):
                    output, result = read(rows, output) if rows else (0 * sum(x.sum() for x in output.values()), None)
                elif chunks > 1:  # only what travels is padded
                    sent = longest // (topology.tensor.size if topology.sequence_parallel else 1)
                    output = torch.nn.functional.pad(output, (0, 0, 0, 0, 0, sent - len(output)))
            return output, lambda loss: (loss, self._zero(torch.int32), result)

        queues = [zip(scheduled, repeat(chunk)) for chunk in range(chunks)]
        results = get_forward_backward_func(topology.pipeline.size, chunks if chunks > 1 else None)(
            forward_step_func=forward,
            data_iterator=queues if chunks > 1 else queues[0],
            model=[self._wrapped] * chunks,
            num_microbatches=len(scheduled),
            seq_length=longest * topology.context.size,  # without chunks, stages tell each other their shapes
            micro_batch_size=1,
            forward_only=not training,
        )
        return [result for result in results if result is not None]

    def _zero(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros((), dtype=dtype, device=self._topology.device)
