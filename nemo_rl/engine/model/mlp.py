"""A layer's dense MLP, gated or plain."""

from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.activations import ACTIVATIONS, Activation
from nemo_rl.engine.model.forward_context import ForwardContext
from nemo_rl.engine.model.linear import ColumnLinear, RowLinear
from nemo_rl.models.architecture import Architecture


class MLP(nn.Module):
    def __init__(self, config: Any, architecture: Architecture, width: int) -> None:
        super().__init__()
        a = architecture
        self._gated, self._activation = a.gated, ACTIVATIONS[a.activation]
        self.up = ColumnLinear.of(config, a.hidden, width * (1 + a.gated), a.mlp_bias)
        self.down = RowLinear.of(config, width, a.hidden, a.mlp_bias)

    def forward(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        inner = self.up(x, context.decoding)
        inner = glu(inner, self._activation) if self._gated else self._activation.function(inner)
        return self.down(inner, residual, context.decoding)


def glu(x: Tensor, activation: Activation) -> Tensor:
    return _GLU.apply(x, activation) if x.requires_grad else kernels.on(x.device).glu(x, activation)


class _GLU(torch.autograd.Function):
    """Keeps only its input, and computes the activation again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return kernels.on(x.device).glu(x, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return kernels.on(x.device).glu_backward(grad, x, ctx.activation), None
