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
from nemo_rl.models.layout import Layout
from nemo_rl.types.ranks import Replicas

# Ranks wait here while one reads data or writes an export. A dead rank is noticed by other means.
_PATIENCE = timedelta(days=1)


class Topology:
    """Starts Megatron's process groups, and those over gloo that carry host memory."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        megatron_on_cpu.adapt(device)
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            layout.tensor,
            layout.pipeline,
            context_parallel_size=layout.context,
            expert_model_parallel_size=layout.expert,
            create_gloo_process_groups=False,
        )
        self.layout, self.device = layout, device
        self.sequence_parallel = layout.sequence and layout.tensor > 1
        self.tensor = Group(parallel_state.get_tensor_model_parallel_group())
        self.pipeline = Group(parallel_state.get_pipeline_model_parallel_group())
        self.context = Group(parallel_state.get_context_parallel_group())
        self.data = Group(parallel_state.get_data_parallel_group())
        # The data and context ranks together, which have the same dense weights.
        self.copies = Group(parallel_state.get_data_parallel_group(with_context_parallel=True))
        self.expert = Group(parallel_state.get_expert_model_parallel_group())
        self.expert_copies = Group(parallel_state.get_expert_data_parallel_group())
        # `background` is for the thread that finishes a checkpoint.
        self.world, self.background = (HostGroup(dist.new_group(backend="gloo", timeout=_PATIENCE)) for _ in range(2))
        grid = np.arange(self.world.size).reshape(layout.pipeline, -1, layout.tensor)  # as Megatron orders the ranks
        self.stages = _host_group(grid.reshape(layout.pipeline, -1).T)
        members = grid.swapaxes(0, 1).reshape(self.copies.size, -1)
        self.replicas = Replicas(
            members.tolist(), self.copies.rank, _host_group(members), self.pipeline.last and self.tensor.first
        )
        self.expert_hosts = _host_group(grid.swapaxes(1, 2).reshape(-1, layout.expert)) if layout.expert > 1 else None

    @property
    def is_output_rank(self) -> bool:
        """Whether this rank reports the results of its data-parallel replica's micro-batches."""
        return self.replicas.reports and self.context.first


def _host_group(groups: np.ndarray) -> HostGroup:
    """This rank's, among groups that divide the world."""
    return HostGroup(dist.new_subgroups_by_enumeration(groups.tolist(), _PATIENCE, "gloo")[0])


def start(layout: Layout, device: torch.device) -> Topology:
    """The topology of a layout. Process groups are never freed, so a second run in a process reuses them."""
    return _started(layout, device, dist.group.WORLD)


@lru_cache(1)
def _started(layout: Layout, device: torch.device, world: Any) -> Topology:
    return Topology(layout, device)
