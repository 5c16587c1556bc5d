"""A layer's norms, activations and rotation, which keep as little as they can for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nemo_rl.mcore.kernels import compiled_extension, takes_triton

_aten = torch.ops.aten


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]  # takes the output's gradient and the input, and fills `grad_input`

    def gate(self, x: Tensor) -> Tensor:
        """The function of the first half of each row, times the second half."""
        return _Gate.apply(x, self) if x.requires_grad else _gate(x, self)


ACTIVATIONS = {
    "gelu": Activation(functional.gelu, _aten.gelu_backward),
    "gelu_tanh": Activation(*(partial(f, approximate="tanh") for f in (functional.gelu, _aten.gelu_backward))),
    "relu": Activation(functional.relu, partial(_aten.threshold_backward, threshold=0)),
    "silu": Activation(functional.silu, _aten.silu_backward),
}


def _gate(x: Tensor, activation: Activation) -> Tensor:
    if takes_triton(x) and activation.function is functional.silu:
        from nemo_rl.mcore.fused import pointwise as fused

        return fused.gate(x)
    gate, inner = x.chunk(2, 1)
    return activation.function(gate).mul_(inner)


class _Gate(torch.autograd.Function):
    """Computes the activation again in the backward pass, and writes both halves of the gradient in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return _gate(x, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        result = x.new_empty(x.shape)
        if takes_triton(x) and ctx.activation.function is functional.silu:
            from nemo_rl.mcore.fused import pointwise as fused

            fused.gate_backward(grad, x, result)
            return result, None
        (gate, inner), (for_gate, for_inner) = x.chunk(2, 1), result.chunk(2, 1)
        ctx.activation.backward(grad * inner, gate, grad_input=for_gate)
        torch.mul(ctx.activation.function(gate), grad, out=for_inner)
        return result, None


class Norm(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self._shape, self._eps = (hidden_size,), eps
        self._rms = config.normalization == "RMSNorm"
        for name in ["weight"] if self._rms else ["weight", "bias"]:
            parameter: Any = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype, device="cpu"))
            parameter.sequence_parallel = config.sequence_parallel
            self.register_parameter(name, parameter)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and compiled_extension("fused_layer_norm_cuda", x.device):
            from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine

            if self._rms:
                return fused_rms_norm_affine(x, self.weight, self._shape, self._eps)
            return fused_layer_norm_affine(x, self.weight, self.bias, self._shape, self._eps)
        if not self._rms:
            return torch.layer_norm(x, self._shape, self.weight, self.bias, self._eps)
        if x.is_cpu and x.dtype == torch.float32:
            return _RMSNorm.apply(x, self.weight, self._eps)
        return torch.rms_norm(x, self._shape, self.weight, self._eps)


class _RMSNorm(torch.autograd.Function):
    """PyTorch fuses this only on a GPU. On a CPU it differentiates each step, and keeps `x` twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = x.square().mean(1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        both = grad * x
        for_weight = scale[:, 0] @ both if ctx.needs_input_grad[1] else None
        along = (both @ weight)[:, None] * scale.square()
        return torch.mul(grad, weight, out=both).addcmul_(x, along, value=-1 / x.shape[1]).mul_(scale), for_weight, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size = cos.shape[2]
    if size < x.shape[2]:
        return torch.cat([rotate(x[:, :, :size], cos, sin), x[:, :, size:]], 2)
    if takes_triton(x):
        from nemo_rl.mcore.fused import pointwise as fused

        return fused.Rotation.apply(x, cos, sin)
    return torch.addcmul(x * cos, x.roll(size // 2, 2), sin)
