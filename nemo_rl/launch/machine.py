"""The devices that a job runs on, or is planned for."""

import os
import resource
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nemo_rl.errors import UserError
from nemo_rl.launch.devices import DEVICES, Device, named
from nemo_rl.launch.hpu import HPUAccelerator
from nemo_rl.launch.ranks import detect
from nemo_rl.launch.settings import ParallelSettings, PlanSettings, TrainerSettings

GIB = 2**30
_GAUDI_BYTES = 96 * GIB  # of a Gaudi 2


@dataclass(frozen=True)
class Machine:
    kind: str
    devices: int  # on each node
    nodes: int
    precision: str
    memory: int  # for each rank
    device: Device | None = None  # if its rates are known


def find(settings: TrainerSettings, plan: PlanSettings | None = None, measured: bool = True) -> Machine:
    """What the settings leave open follows the launcher and this machine. A plan may name other devices.

    Unless `measured`, the memory is left at 0.
    """
    launch, present = detect(os.environ, os.isatty(0)), torch.cuda.device_count()
    gib = plan and (plan.gib or (plan.device and DEVICES[plan.device].gib))
    kind = {"auto": "cuda" if present or gib else "cpu", "gpu": "cuda"}.get(settings.accelerator, settings.accelerator)
    if kind == "hpu" and not gib:
        present = HPUAccelerator().auto_device_count()
    tasks = launch.tasks if launch.name == "sbatch" else launch.per_node
    followed = tasks > 1 or kind == "cpu" or launch.name == "torchrun"
    devices = settings.devices or (tasks if followed else max(1, present))
    if kind != "cpu" and devices > present and not gib:
        fix = (
            "Lower it, or let each task see all those of its node."
            if present
            else "Check the driver and torch's build."
        )
        fix += " Name the device with plan.device=h100." if plan else " To try the run, set trainer.accelerator=cpu."
        raise UserError(f"trainer.devices={devices}, but this process sees {present} accelerators. {fix}")
    old = kind == "cuda" and not gib and not has_bf16()
    precision = settings.precision or ("32-true" if kind == "cpu" or old else "bf16-mixed")
    size = int(float(gib) * GIB) if gib else memory(kind, devices) if measured else 0
    device = DEVICES[plan.device] if plan and plan.device else None if gib or not measured else rated(kind)
    return Machine(kind, devices, settings.num_nodes or launch.nodes or 1, precision, size, device)


def rated(kind: str) -> Device | None:
    return named(torch.cuda.get_device_name(0)) if kind == "cuda" else None


def raise_file_limit() -> None:
    """Gloo keeps a socket open for each other rank, and many systems allow only 1,024 files at first."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def has_bf16() -> bool:
    """GPUs before Ampere, such as the T4 and the V100, have no bf16 matmuls."""
    return torch.cuda.get_device_capability(0) >= (8, 0)


def prepare_cuda(parallel: ParallelSettings) -> None:
    """Call it before anything starts CUDA. Megatron's overlap of matmuls with all-reduces counts on one queue."""
    if parallel.tensor > 1 or (parallel.is_open and torch.cuda.device_count() > 1):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        # NCCL must not register the buffers of a CUDA graph while the allocator has expandable segments.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def configure_allocator() -> None:
    """Expandable segments let activations and the KV cache take turns in the same memory, whatever their sizes."""
    if not any("expandable_segments" in os.environ.get(f"PYTORCH_{x}ALLOC_CONF", "") for x in ("", "CUDA_")):
        given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [given, "expandable_segments:True"])))


def accelerator(machine: Machine) -> Any:
    return HPUAccelerator() if machine.kind == "hpu" else machine.kind


def memory(kind: str, devices: int) -> int:
    """For each rank: all of a device, or its part of the host's or the container's."""
    if kind != "cpu":
        return torch.cuda.get_device_properties(0).total_memory if kind == "cuda" else _GAUDI_BYTES
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    sizes += [
        int(text) for path in Path("/sys/fs/cgroup").glob("memory.max") if (text := path.read_text().strip()).isdigit()
    ]
    return min(sizes) // devices
