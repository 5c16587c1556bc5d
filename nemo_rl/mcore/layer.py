"""One transformer layer, for training, scoring and decoding alike. Hidden states are [T, hidden]."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_layer import BaseTransformerLayer
from torch import Tensor, nn

from nemo_rl.mcore.attention import Attend
from nemo_rl.mcore.kernels import take
from nemo_rl.mcore.linear import ColumnLinear, RowLinear
from nemo_rl.mcore.pointwise import ACTIVATIONS, Norm, rotate
from nemo_rl.mcore.topology import Axis
from nemo_rl.models.architecture import Architecture


@dataclass(frozen=True)
class Context:
    """What the layers need to know about the tokens of one pass."""

    attend: Attend
    rotation: tuple[Tensor, Tensor] | None  # cosines and signed sines, [T, 1, rotated size]
    decoding: bool


class Layer(nn.Module, BaseTransformerLayer):
    query_norm: Tensor
    key_norm: Tensor

    def __init__(self, config: Any, layer_number: int, architecture: Architecture, ranks: Axis, **_: Any) -> None:
        super().__init__()
        self._architecture = a = architecture
        self.config = config  # Megatron's schedule reads it
        self.layer_number = layer_number  # from 1, within the stage
        self._ranks, self._activation = ranks, ACTIVATIONS[a.activation]
        self._queries, self._keys = a.attended(ranks.rank, ranks.size)
        self._cut = bool(a.kv_heads % ranks.size)  # whether the ranks' shares of the weights cut through heads
        column = partial(ColumnLinear, config=config, init_method=None)
        row = partial(RowLinear, config=config, init_method=None, input_is_parallel=True, skip_bias_add=False)
        self.attention_norm = Norm(config, a.hidden, a.norm_eps)
        self.qkv = column(a.hidden, (a.heads + 2 * a.kv_heads) * a.head_size, bias=a.qkv_bias)
        for name in a.family.head_norms:
            self.register_parameter(name, nn.Parameter(torch.empty(a.head_size, device="cpu")))
        self.projection = row(a.heads * a.head_size, a.hidden, bias=a.projection_bias)
        self.mlp_norm = Norm(config, a.hidden, a.norm_eps)
        self.up = column(a.hidden, a.ffn * (1 + a.gated), bias=a.mlp_bias)
        self.down = row(a.ffn, a.hidden, bias=a.mlp_bias)

    def forward(self, x: Tensor, context: Context, wanted: Tensor | None = None) -> Tensor:
        """`wanted` lists the only tokens whose result is needed. The others serve just as keys and values."""
        a, plain = self._architecture, context.decoding
        mixed = self._attend(self.qkv(self.attention_norm(x), plain), context)
        if wanted is not None:
            x, mixed = take(x, wanted), take(mixed, wanted)
        attended = x + self.projection(mixed, plain)
        inner = self.up(self.mlp_norm(x if a.parallel_residual else attended), plain)
        inner = self._activation.gate(inner) if a.gated else self._activation.function(inner)
        return attended + self.down(inner, plain)

    def _attend(self, mixed: Tensor, context: Context) -> Tensor:
        a, sizes = self._architecture, [len(self._queries), len(self._keys)]
        if a.interleaved:
            mixed = mixed.unflatten(1, (-1, 3, a.head_size)).transpose(1, 2).flatten(1, 2)
        else:
            mixed = (self._whole_heads(mixed) if self._cut else mixed).unflatten(1, (-1, a.head_size))
        turned, value = mixed.split_with_sizes([sum(sizes), sizes[1]], 1)
        if a.family.head_norms:
            gains: Any = self.query_norm, self.key_norm
            if self._ranks.size > 1 and not context.decoding:  # each rank sees only some of the heads that use them
                gains = tensor_parallel.copy_to_tensor_model_parallel_region(torch.stack(gains), self._ranks.group)
            gains = torch.cat([gain.expand(size, -1) for gain, size in zip(gains, sizes, strict=True)])
            turned = torch.rms_norm(turned, (a.head_size,), None, a.norm_eps) * gains
        if context.rotation:
            turned = rotate(turned, *context.rotation)
        query, key = turned.split_with_sizes(sizes, 1)
        output = context.attend(self.layer_number - 1, query, key, value).flatten(1)
        if not self._cut:
            return output
        width = a.heads * a.head_size // self._ranks.size
        return output.narrow(1, self._ranks.rank * width - self._queries.start * a.head_size, width)

    def _whole_heads(self, mixed: Tensor) -> Tensor:
        """This rank's heads, from the shares of all ranks."""
        a, ranks = self._architecture, self._ranks
        every = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(mixed, group=ranks.group)
        widths = [heads * a.head_size // ranks.size for heads in (a.heads, a.kv_heads, a.kv_heads)]
        parts = every.unflatten(1, (ranks.size, -1)).split_with_sizes(widths, 2)
        wanted = zip(parts, (self._queries, self._keys, self._keys), strict=True)
        return torch.cat([x.flatten(1)[:, h.start * a.head_size : h.stop * a.head_size] for x, h in wanted], 1)
