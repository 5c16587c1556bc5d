"""The process groups of a layout."""

from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from nemo_rl.engine.parallel import megatron_on_cpu
from nemo_rl.engine.parallel.collectives import Group, HostGroup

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
        pipelines = sorted(set(self.world.gather(tuple(dist.get_process_group_ranks(self.pipeline.group)))))
        self.stages = HostGroup(dist.new_subgroups_by_enumeration(pipelines, backend="gloo")[0])

    @property
    def is_output_rank(self) -> bool:
        """Whether this rank reports the results of its data-parallel replica."""
        return self.pipeline.last and self.tensor.first


def start(tensor: int, pipeline: int, sequence: bool, device: torch.device) -> Topology:
    """The topology of a layout. Process groups are never freed, so a second run in a process reuses them."""
    return _started(tensor, pipeline, sequence, device, dist.group.WORLD)


@lru_cache(1)
def _started(tensor: int, pipeline: int, sequence: bool, device: torch.device, world: Any) -> Topology:
    return Topology(tensor, pipeline, sequence, device)
