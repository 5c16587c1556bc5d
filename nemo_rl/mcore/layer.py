"""One transformer layer, for training, scoring and decoding alike. Hidden states are [T, hidden]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.transformer_layer import BaseTransformerLayer
from torch import Tensor, nn
from torch.nn import functional

from nemo_rl.mcore.attention import Attend
from nemo_rl.mcore.kernels import compiled_extension
from nemo_rl.mcore.linear import ColumnLinear, RowLinear
from nemo_rl.models.architecture import Architecture

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


@dataclass(frozen=True)
class Context:
    """What the layers need to know about the tokens of one pass."""

    attend: Attend
    rotation: tuple[Tensor, Tensor] | None  # cosines and signed sines, [T, 1, head size]
    decoding: bool


class Norm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self._shape, self._eps = (hidden_size,), eps
        self._rms = config.normalization == "RMSNorm"
        for name in ["weight"] if self._rms else ["weight", "bias"]:
            parameter: Any = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype, device="cpu"))
            parameter.sequence_parallel = config.sequence_parallel
            self.register_parameter(name, parameter)

    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and compiled_extension("fused_layer_norm_cuda", x.device):
            from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine

            if self._rms:
                return fused_rms_norm_affine(x, self.weight, self._shape, self._eps)
            return fused_layer_norm_affine(x, self.weight, self.bias, self._shape, self._eps)
        if self._rms:
            return torch.rms_norm(x, self._shape, self.weight, self._eps)
        return torch.layer_norm(x, self._shape, self.weight, self.bias, self._eps)


class Layer(nn.Module, BaseTransformerLayer):
    def __init__(self, config: Any, layer_number: int, architecture: Architecture, **_: Any) -> None:
        super().__init__()
        a, ranks = architecture, config.tensor_model_parallel_size
        self.config = config  # Megatron's schedule reads it
        self.layer_number = layer_number  # from 1, within the stage
        self._heads, self._kv_heads, self._head_size = a.heads // ranks, a.kv_heads // ranks, a.head_size
        self._activation, self._gated = _ACTIVATIONS[a.activation], a.gated
        column = partial(ColumnLinear, config=config, init_method=None)
        row = partial(RowLinear, config=config, init_method=None, input_is_parallel=True, skip_bias_add=False)
        self.attention_norm = Norm(config, a.hidden, a.norm_eps)
        self.qkv = column(a.hidden, (a.heads + 2 * a.kv_heads) * a.head_size, bias=a.attention_bias)
        self.projection = row(a.heads * a.head_size, a.hidden, bias=a.attention_bias)
        self.mlp_norm = Norm(config, a.hidden, a.norm_eps)
        self.up = column(a.hidden, a.ffn * (1 + a.gated), bias=a.mlp_bias)
        self.down = row(a.ffn, a.hidden, bias=a.mlp_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        plain = context.decoding
        mixed = self.qkv(self.attention_norm(x), plain).unflatten(1, (-1, self._head_size))
        turned, value = mixed.split_with_sizes([self._heads + self._kv_heads, self._kv_heads], 1)
        if context.rotation:
            cos, sin = context.rotation
            turned = torch.addcmul(turned * cos, turned.roll(self._head_size // 2, 2), sin)
        query, key = turned.split_with_sizes([self._heads, self._kv_heads], 1)
        x = x + self.projection(context.attend(self.layer_number - 1, query, key, value).flatten(1), plain)
        inner = self.up(self.mlp_norm(x), plain)
        if self._gated:
            gate, inner = inner.chunk(2, 1)
            return x + self.down(self._activation(gate) * inner, plain)
        return x + self.down(self._activation(inner), plain)
