"""The back end for any NVIDIA GPU. `fused` adds Triton kernels for those from Ampere on."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.nn.attention
from torch import Tensor

from nemo_rl.engine.kernels.attention import PackedAttention, Segment
from nemo_rl.engine.kernels.cuda.flash import FlashAttention
from nemo_rl.engine.kernels.interface import Kernels, has_grouped_mm
from nemo_rl.models import budgets


@cache
def _imports(name: str) -> bool:
    try:
        return bool(import_module(name))
    except ImportError:
        return False


class CudaKernels(Kernels):
    has_fused_adam = True

    def has_extension(self, name: str) -> bool:
        """Apex may be installed without its extensions, as plain Python."""
        return _imports(name)

    def upload(self, values: Any, dtype: type = np.int64) -> Tensor:
        pinned = torch.from_numpy(np.ascontiguousarray(values, dtype=dtype)).pin_memory()
        return pinned.to(self.device, non_blocking=True)

    def offloaded(self, x: Tensor) -> Tensor:
        return torch.empty_like(x, device="cpu", pin_memory=True).copy_(x)

    def download(self, x: Tensor) -> Callable[[], Tensor]:
        copy, done = torch.empty_like(x, device="cpu", pin_memory=True).copy_(x, non_blocking=True), torch.cuda.Event()
        done.record()

        def wait() -> Tensor:
            done.synchronize()
            return copy

        return wait

    def kv_cache_bytes(self, working: int) -> int:
        """All that is free, with what the allocator holds idle, less the headroom."""
        free, total = torch.cuda.mem_get_info(self.device)
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return max(0, free + idle - working - int((1 - budgets.HEADROOM) * total))

    def take_peak_bytes(self) -> int:
        peak = torch.cuda.max_memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak

    def linear_fp32(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.dtype == torch.float32:
            return super().linear_fp32(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if left.dtype == torch.float32:
            super().add_matmul(total, left, right)
        else:
            torch.addmm(total, left, right, out_dtype=torch.float32, out=total)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not self.has_extension("fused_layer_norm_cuda"):
            return super().rms_norm(x, weight, eps)
        from apex.normalization.fused_layer_norm import fused_rms_norm_affine

        return fused_rms_norm_affine(x, weight, tuple(weight.shape), eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if not self.has_extension("fused_layer_norm_cuda"):
            return super().layer_norm(x, weight, bias, eps)
        from apex.normalization.fused_layer_norm import fused_layer_norm_affine

        return fused_layer_norm_affine(x, weight, bias, tuple(weight.shape), eps)

    @cached_property
    def _generation(self) -> int:
        """9 for Hopper, and 10 for Blackwell."""
        return torch.cuda.get_device_capability(self.device)[0]

    @cached_property
    def _has_newer_flash(self) -> bool:
        """Has PyTorch call FlashAttention 3 or 4 in the place of its own, if one is installed that suits the GPU."""
        for name, module, generations in (
            ("FA3", "flash_attn_interface", (9,)),
            ("FA4", "flash_attn.cute.interface", (9, 10)),
        ):
            if self._generation in generations and _imports(module):
                torch.nn.attention.activate_flash_attention_impl(name)
                return True
        return False

    def attention(
        self, segments: Sequence[Segment], window: int | None, flash: bool, sinks: bool = False
    ) -> PackedAttention:
        if not flash:
            return super().attention(segments, window, flash)
        cudnn = not self._has_newer_flash and self._generation >= 9 and not sinks
        return FlashAttention(segments, window, self.upload, cudnn)

    def can_record_experts(self, dtype: torch.dtype, *widths: int) -> bool:
        return self._generation in (9, 10) and dtype == torch.bfloat16 and has_grouped_mm(dtype, *widths)
