"""The process groups of a layout."""

from datetime import timedelta
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from nemo_rl.engine.parallel import megatron_on_cpu
from nemo_rl.engine.parallel.collectives import Group, HostGroup
from nemo_rl.types.ranks import Replicas

# Ranks wait here while one reads data or writes an export. A dead rank is noticed by other means.
_PATIENCE = timedelta(days=1)


class Topology:
    """Starts Megatron's process groups. `world`, and `stages` for this rank's pipeline, carry host memory."""

    def __init__(self, tensor: int, pipeline: int, sequence: bool, device: torch.device) -> None:
        megatron_on_cpu.adapt(device)
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(tensor, pipeline, create_gloo_process_groups=False)
        self.device = device
        self.sequence_parallel = sequence and tensor > 1
        self.tensor = Group(parallel_state.get_tensor_model_parallel_group())
        self.pipeline = Group(parallel_state.get_pipeline_model_parallel_group())
        self.data = Group(parallel_state.get_data_parallel_group())
        self.world = HostGroup(dist.new_group(backend="gloo", timeout=_PATIENCE))
        grid = np.arange(self.world.size).reshape(pipeline, -1, tensor)  # as Megatron orders the ranks
        self.stages = _host_group(grid.reshape(pipeline, -1).T.tolist())
        members = grid.swapaxes(0, 1).reshape(self.data.size, -1).tolist()
        self.replicas = Replicas(members, self.data.rank, _host_group(members), self.is_output_rank)

    @property
    def is_output_rank(self) -> bool:
        """Whether this rank reports the results of its data-parallel replica."""
        return self.pipeline.last and self.tensor.first


def _host_group(groups: list[list[int]]) -> HostGroup:
    """This rank's, among groups that divide the world."""
    return HostGroup(dist.new_subgroups_by_enumeration(groups, _PATIENCE, "gloo")[0])


def start(tensor: int, pipeline: int, sequence: bool, device: torch.device) -> Topology:
    """The topology of a layout. Process groups are never freed, so a second run in a process reuses them."""
    return _started(tensor, pipeline, sequence, device, dist.group.WORLD)


@lru_cache(1)
def _started(tensor: int, pipeline: int, sequence: bool, device: torch.device, world: Any) -> Topology:
    return Topology(tensor, pipeline, sequence, device)
