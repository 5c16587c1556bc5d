"""The CPU's back end. It has only what saves a tenth of some job's time or memory, or what the result depends on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nemo_rl.engine.kernels import sdpa
from nemo_rl.engine.kernels.attention import PackedAttention, Segment, effective_window
from nemo_rl.engine.kernels.cpu import blocked, onednn
from nemo_rl.engine.kernels.interface import Kernels, sorted_top_p_threshold


class CpuKernels(Kernels):
    decode_burst = queued_bursts = 1
    overlaps_all_reduce = False
    has_fused_adam = True
    logit_tile = 512, 1024  # whose logits stay in the processor's cache

    def take_peak_bytes(self) -> int:
        """The whole process's, since it began."""
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return onednn.linear(x, weight, bias) if onednn.suits(weight) else super().linear(x, weight, bias)

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return total.add_(self.linear(x, weight))

    def linear_plus(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self.linear(x, weight).add_(residual)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if left.dtype == torch.float32 and onednn.suits(total):
            onednn.add_matmul(total, left, right)
        else:
            super().add_matmul(total, left, right)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def add_rows(self, total: Tensor, rows: Tensor, values: Tensor) -> None:
        total.index_add_(0, rows, values)

    def squared_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """In parts, since one long sum in fp32 is off by whole percents here."""
        return super().squared_norm([part for tensor in tensors for part in tensor.split(1 << 15)])

    def attention(
        self, segments: Sequence[Segment], window: int | None, flash: bool, sinks: bool = False
    ) -> PackedAttention:
        def for_long(segment: Segment) -> PackedAttention | None:
            suits = blocked.suits(segment) and not (sinks or effective_window(window, segment.num_keys))
            return blocked.attention if suits else None

        return sdpa.BucketedAttention(segments, window, self.upload, for_long)

    def top_p_threshold(self, mass: Tensor, top_p: float) -> Tensor:
        """NumPy's sort is vectorised, and makes no indices."""
        return sorted_top_p_threshold(torch.from_numpy(np.sort(mass.numpy())).flip(1), top_p)
