"""The back end for GPUs from Ampere on, with our Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl.engine.kernels.activations import ACTIVATIONS, Activation
from nemo_rl.engine.kernels.attention import Attend, DecodeStep
from nemo_rl.engine.kernels.cuda import CudaKernels, decode_attention, pointwise
from nemo_rl.engine.kernels.cuda import logits as fused_logits
from nemo_rl.engine.kernels.cuda import top_p as fused_top_p

_SILU = ACTIVATIONS["silu"]


class TritonKernels(CudaKernels):
    def glu(self, x: Tensor, activation: Activation) -> Tensor:
        return pointwise.swiglu(x) if activation is _SILU else super().glu(x, activation)

    def glu_backward(self, grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return pointwise.swiglu_backward(grad, x) if activation is _SILU else super().glu_backward(grad, x, activation)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return pointwise.RoPE.apply(x, cos, sin)

    def decode_attention(self, step: DecodeStep, flash: bool) -> Attend:
        if not flash:
            return super().decode_attention(step, flash)
        return lambda layer, *qkv: decode_attention.attend(step, layer, *qkv)

    def logit_statistics(
        self, logits: Tensor, bias: Tensor | None, scale: float, labels: Tensor, entropy: bool
    ) -> Tensor:
        return fused_logits.statistics(logits, bias, scale, labels)

    def logit_gradient(
        self,
        logits: Tensor,
        bias: Tensor | None,
        scale: float,
        labels: Tensor,
        about: Tensor,
        entropy: bool,
        dtype: Any,
    ) -> Tensor:
        grad = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
        fused_logits.gradient(logits, bias, scale, labels, about, grad)
        return grad

    def top_p_threshold(self, mass: Tensor, top_p: float) -> Tensor:
        return fused_top_p.threshold(mass, top_p)
