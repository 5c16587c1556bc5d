"""One interface to everything that differs between devices. This is the only place that asks which device it is."""

from functools import cache

import torch

from nemo_rl.engine.kernels.interface import Kernels


@cache
def on(device: torch.device) -> Kernels:
    if device.type == "cpu":
        from nemo_rl.engine.kernels.cpu import CpuKernels

        return CpuKernels(device)
    if device.type == "cuda":
        from nemo_rl.engine.kernels.cuda import CudaKernels

        if torch.cuda.get_device_capability(device) < (8, 0):  # Triton supports GPUs from Ampere on
            return CudaKernels(device)
        from nemo_rl.engine.kernels.cuda.fused import TritonKernels

        return TritonKernels(device)
    return Kernels(device)
