"""A layer's self-attention, with grouped KV heads, per-head norms and RoPE. Hidden states are [T, hidden]."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.attention import Attend
from nemo_rl.engine.model.linear import ColumnLinear, RowLinear
from nemo_rl.engine.parallel.collectives import Group
from nemo_rl.models.architecture import Architecture


@dataclass(frozen=True)
class ForwardContext:
    """What the layers need to know about the tokens of one forward pass."""

    attend: Attend
    rope: tuple[Tensor, Tensor] | None  # as `Kernels.rope` takes them, but only as wide as the part that is rotated
    decoding: bool


class SelfAttention(nn.Module):
    """`forward` leaves `projection` to the layer, which may first drop the tokens whose result is not needed."""

    query_norm: Tensor
    key_norm: Tensor

    def __init__(self, config: Any, layer: int, architecture: Architecture, ranks: Group) -> None:
        """`layer` is counted from 0, within the stage."""
        super().__init__()
        self._architecture = a = architecture
        self._layer, self._ranks = layer, ranks
        self._queries, self._keys = a.attended(ranks.rank, ranks.size)
        self._splits_heads = bool(a.kv_heads % ranks.size)  # whether the ranks' shards of the weights cut through heads
        self.qkv = ColumnLinear.of(config, a.hidden, (a.heads + 2 * a.kv_heads) * a.head_size, a.qkv_bias)
        for name in a.family.head_norms:
            self.register_parameter(name, nn.Parameter(torch.empty(a.head_size, device="cpu")))
        self.projection = RowLinear.of(config, a.heads * a.head_size, a.hidden, a.projection_bias)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        a, sizes, qkv = self._architecture, [len(self._queries), len(self._keys)], self.qkv(x, context.decoding)
        if a.interleaved:
            qkv = qkv.unflatten(1, (-1, 3, a.head_size)).transpose(1, 2).flatten(1, 2)
        else:
            qkv = (self._whole_heads(qkv) if self._splits_heads else qkv).unflatten(1, (-1, a.head_size))
        query_and_key, value = qkv.split_with_sizes([sum(sizes), sizes[1]], 1)
        query_and_key = self._normed_and_rotated(query_and_key, context)
        query, key = query_and_key.split_with_sizes(sizes, 1)
        output = context.attend(self._layer, query, key, value).flatten(1)
        if not self._splits_heads:
            return output
        width = a.heads * a.head_size // self._ranks.size
        return output.narrow(1, self._ranks.rank * width - self._queries.start * a.head_size, width)

    def _normed_and_rotated(self, x: Tensor, context: ForwardContext) -> Tensor:
        a, ops, rope = self._architecture, kernels.on(x.device), context.rope
        if a.family.head_norms:
            gains: Any = self.query_norm, self.key_norm
            if context.decoding and rope and rope[0].shape[2] == a.head_size:
                return ops.head_norms_and_rope(x, gains, len(self._queries), a.norm_eps, *rope)
            if self._ranks.size > 1 and not context.decoding:  # each rank sees only some of the heads that use them
                gains = tensor_parallel.copy_to_tensor_model_parallel_region(torch.stack(gains), self._ranks.group)
            x = ops.head_norms(x, gains, len(self._queries), a.norm_eps)
        return apply_rope(x, *rope) if rope else x

    def _whole_heads(self, qkv: Tensor) -> Tensor:
        """This rank's heads, from the shards of all ranks."""
        a, ranks = self._architecture, self._ranks
        every = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(qkv, group=ranks.group)
        widths = [heads * a.head_size // ranks.size for heads in (a.heads, a.kv_heads, a.kv_heads)]
        parts = every.unflatten(1, (ranks.size, -1)).split_with_sizes(widths, 2)
        wanted = zip(parts, (self._queries, self._keys, self._keys), strict=True)
        return torch.cat([x.flatten(1)[:, h.start * a.head_size : h.stop * a.head_size] for x, h in wanted], 1)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size = cos.shape[2]
    if size < x.shape[2]:
        return torch.cat([apply_rope(x[:, :, :size], cos, sin), x[:, :, size:]], 2)
    return kernels.on(x.device).rope(x, cos, sin)
