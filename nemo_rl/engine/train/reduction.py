"""Summing gradients over the data and context ranks, bucket by bucket, while the backward pass goes on.

Megatron's own trigger counts autograd's hooks, which differ between a filler and a real micro-batch, and which our
matmuls bypass. Here a bucket starts when the last micro-batch has passed back through the lowest layer in it.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch import Tensor

from nemo_rl.engine.model.stage import Stage
from nemo_rl.engine.parallel.collectives import Group
from nemo_rl.models import budgets
from nemo_rl.models.table import LAYERS


class DataParallelStage(DistributedDataParallel):
    """Megatron lays out the buffers and their buckets."""

    def __init__(self, stage: Stage, before_reduction: Callable[[], None]) -> None:
        topology = stage.topology
        size = max(budgets.BUCKET_ELEMENTS, budgets.BUCKET_ELEMENTS // 40 * topology.copies.size)  # Megatron's rule
        options = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True}
        buffers = DistributedDataParallelConfig(
            **options, overlap_grad_reduce=topology.copies.size > 1, bucket_size=size
        )
        super().__init__(stage.config, buffers, stage)
        layers = {parameter: _layer_of(name, stage.architecture.layers) for name, parameter, _ in stage.weights()}
        found = [
            (min(layers[parameter] for parameter in bucket.params), bucket.grad_data, ranks)
            for buffers, ranks in (
                (self.buffers, topology.copies),
                (self.expert_parallel_buffers, topology.expert_copies),
            )
            for buffer in buffers
            for bucket in buffer.buckets
            if ranks.size > 1
        ]
        self._buckets: list[tuple[int, Tensor, Group]] = sorted(found, key=lambda bucket: -bucket[0])
        self._before_reduction = before_reduction

    def _make_backward_post_hook(self, parameter: Any) -> Callable[..., None]:
        def accumulate(*_: Any) -> None:
            # Apex's fused matmul leaves a stand-in, which is zero if the weight has other uses.
            if parameter.grad is not None and (
                not parameter.grad_added_to_main_grad or getattr(parameter, "zero_out_wgrad", False)
            ):
                parameter.main_grad.add_(parameter.grad)
            parameter.grad = None

        return accumulate

    def zero_grad_buffer(self) -> None:
        super().zero_grad_buffer()
        self._waiting, self._started = deque(self._buckets), list[Callable[[], Any]]()

    def reduce_from(self, layer: int) -> None:
        """Start on the buckets that hold nothing below this layer."""
        while self._waiting and self._waiting[0][0] >= layer:
            if not self._started:
                self._before_reduction()
            _, gradients, ranks = self._waiting.popleft()
            self._started.append(ranks.start_reduce_scatter(gradients))

    def finish_grad_sync(self, **_: Any) -> None:
        self.reduce_from(-1)
        for wait in self._started:
            wait()


def _layer_of(name: str, layers: int) -> int:
    return int(name.split(".")[2]) if name.startswith(LAYERS) else -1 if name.startswith("embedding.") else layers
