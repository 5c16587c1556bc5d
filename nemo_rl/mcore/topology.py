"""Which rank is which, and how ranks exchange Python objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from nemo_rl.errors import SharedError, UserError
from nemo_rl.mcore import cpu, gloo
from nemo_rl.policy import Item, Result

# Ranks wait here while one reads data or writes an export. A dead rank is noticed by other means.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Axis:
    group: Any
    rank: int
    size: int

    @classmethod
    def of(cls, group: Any) -> "Axis":
        return cls(group, group.rank(), group.size())

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def last(self) -> bool:
        return self.rank == self.size - 1

    def peer(self, rank: int) -> int:
        """The global rank of a member."""
        return dist.get_global_rank(self.group, rank % self.size)

    def joined(self, x: torch.Tensor) -> torch.Tensor:
        """The members' tensors, all of one shape, end to end along their first axis."""
        if self.size == 1:
            return x
        every = x.new_empty(self.size * len(x), *x.shape[1:])
        if x.is_cpu:
            gloo.all_gather(every, x.contiguous(), self.group)
        else:
            dist.all_gather(list(every.chunk(self.size)), x.contiguous(), group=self.group)
        return every


class Topology:
    """Starts Megatron's process groups. `world` and `stages` carry host memory, over gloo."""

    def __init__(self, tensor: int, pipeline: int, sequence: bool, device: torch.device) -> None:
        cpu.adapt(device)
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(tensor, pipeline, create_gloo_process_groups=False)
        self.device = device
        self.sequence_parallel = sequence and tensor > 1
        self.tensor = Axis.of(parallel_state.get_tensor_model_parallel_group())
        self.pipeline = Axis.of(parallel_state.get_pipeline_model_parallel_group())
        self.data = Axis.of(parallel_state.get_data_parallel_group())
        self.world = Axis.of(dist.new_group(backend="gloo", timeout=_PATIENCE))
        pipelines = sorted(set(self.gather(tuple(dist.get_process_group_ranks(self.pipeline.group)))))
        self.stages = Axis.of(dist.new_subgroups_by_enumeration(pipelines, backend="gloo")[0])

    @property
    def speaks(self) -> bool:
        """Whether this rank reports the results of its data-parallel replica."""
        return self.pipeline.last and self.tensor.first

    def gather(self, value: Any) -> list[Any]:
        if self.world.size == 1:
            return [value]
        values = [None] * self.world.size
        dist.all_gather_object(values, value, group=self.world.group)
        return values

    def from_first(self, function: Callable[[], Result]) -> Result:
        """Run `function` on rank 0 alone, and give every rank its result."""
        outcome = [function() if self.world.first else None]
        if self.world.size > 1:
            dist.broadcast_object_list(outcome, src=0, group=self.world.group)
        return outcome[0]  # type: ignore[return-value]

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        failure = None
        try:
            mine: Any = {n: function(items[n]) for n in range(self.world.rank, len(items), self.world.size)}
        except UserError as error:
            mine, failure = str(error), error
        results: dict[int, Result] = {}
        for share in self.gather(mine):
            if isinstance(share, str):
                raise SharedError(share) from failure
            results |= share
        return [results[index] for index in range(len(items))]


def start(tensor: int, pipeline: int, sequence: bool, device: torch.device) -> Topology:
    """The topology of a layout. Process groups are never freed, so a second run in a process reuses them."""
    return _started(tensor, pipeline, sequence, device, dist.group.WORLD)


@lru_cache(1)
def _started(tensor: int, pipeline: int, sequence: bool, device: torch.device, world: Any) -> Topology:
    return Topology(tensor, pipeline, sequence, device)
