"""PyTorch's default process group, which all of a run's ranks join."""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist

from nemo_rl.errors import UserError
from nemo_rl.launch.ranks import RankInfo

_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "hpu": "hccl"}


def backend(device: torch.device) -> str:
    if device.type not in _BACKENDS:
        raise UserError(f"trainer.accelerator={device.type}: use cpu, gpu or hpu")
    return _BACKENDS[device.type]


def join(rank_info: RankInfo, device: torch.device) -> None:
    """A group from an earlier run in this process is kept, if it has the same back end and size."""
    if "OMP_NUM_THREADS" not in os.environ and rank_info.devices > 1:  # the ranks of a node share its cores
        cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(max(1, min(cores, (os.cpu_count() or 1) // rank_info.devices)))
    if dist.is_initialized() and (dist.get_backend(), dist.get_world_size()) != (backend(device), rank_info.world):
        dist.destroy_process_group()
    if dist.is_initialized():
        return
    address = f"[{rank_info.address}]" if ":" in rank_info.address else rank_info.address
    rendezvous: dict[str, Any] = {"init_method": f"tcp://{address}:{rank_info.port}"}
    if rank_info.world == 1:
        rendezvous = {"store": dist.HashStore()}
    dist.init_process_group(backend(device), rank=rank_info.rank, world_size=rank_info.world, **rendezvous)


@atexit.register
def _leave() -> None:
    """The group outlives a run, since its model can still decode. NCCL complains if it is never closed."""
    if dist.is_initialized():
        dist.destroy_process_group()
