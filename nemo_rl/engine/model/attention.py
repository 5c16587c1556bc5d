"""A layer's self-attention, with grouped KV heads, per-head norms and RoPE. Hidden states are [T, hidden]."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_rl.engine import kernels
from nemo_rl.engine.model.forward_context import ForwardContext
from nemo_rl.engine.model.linear import ColumnLinear, RowLinear, new_parameter, used_in_part
from nemo_rl.engine.parallel.collectives import Group
from nemo_rl.models.architecture import Architecture


class SelfAttention(nn.Module):
    """`forward` leaves `projection` to the layer, which may first drop the tokens whose result is not needed."""

    query_norm: Tensor
    key_norm: Tensor
    sinks: Tensor

    def __init__(self, config: Any, layer: int, architecture: Architecture, ranks: Group) -> None:
        """`layer` is counted from 0, within the stage."""
        super().__init__()
        self._architecture = a = architecture
        self._layer, self._ranks = layer, ranks
        self._queries, self._keys = a.attended(ranks.rank, ranks.size)
        self._splits_heads = bool(a.kv_heads % ranks.size)  # whether the ranks' shards of the weights cut through heads
        self._head_sizes = (1 + a.output_gate) * a.head_size, a.head_size, a.head_size
        widths = [heads * size for heads, size in zip((a.heads, a.kv_heads, a.kv_heads), self._head_sizes, strict=True)]
        self._widths = [width // ranks.size for width in widths]
        self.qkv = ColumnLinear.of(config, a.hidden, sum(widths), a.qkv_bias)
        for name, width in zip(("query_norm", "key_norm"), self._widths, strict=False) if a.qk_norm else ():
            self.register_parameter(name, new_parameter(a.head_size if a.qk_norm == "each head" else width))
        if a.sinks:
            self.sinks = new_parameter(a.heads)
        self.projection = RowLinear.of(config, a.heads * a.head_size, a.hidden, a.projection_bias)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        a, sizes, qkv = self._architecture, [len(self._queries), len(self._keys)], self.qkv(x, context.decoding)
        qkv = self._normed_over_all_heads(qkv) if a.qk_norm == "all heads" else qkv
        if a.interleaved:
            qkv = qkv.unflatten(1, (-1, 3, a.head_size)).transpose(1, 2).flatten(1, 2)
        else:
            qkv = (self._whole_heads(qkv) if self._splits_heads else qkv).unflatten(1, (-1, a.head_size))
        if a.output_gate:
            gated, keys_and_values = qkv.split_with_sizes([2 * sizes[0], 2 * sizes[1]], 1)
            query, gate = gated.unflatten(1, (-1, 2)).unbind(2)
            qkv = torch.cat([query, keys_and_values], 1)
        query_and_key, value = qkv.split_with_sizes([sum(sizes), sizes[1]], 1)
        query, key = self._normed_and_rotated(query_and_key, context).split_with_sizes(sizes, 1)
        sinks = self._shared(self.sinks, context)[self._queries.start : self._queries.stop] if a.sinks else None
        output = context.mixing.attend(self._layer, query, key, value, sinks)
        output = (output * gate.sigmoid() if a.output_gate else output).flatten(1)
        if not self._splits_heads:
            return output
        width = a.heads * a.head_size // self._ranks.size
        return output.narrow(1, self._ranks.rank * width - self._queries.start * a.head_size, width)

    def _shared(self, parameter: Tensor, context: ForwardContext) -> Tensor:
        return parameter if context.decoding else used_in_part(parameter, self._ranks)

    def _normed_and_rotated(self, x: Tensor, context: ForwardContext) -> Tensor:
        a, ops, rope = self._architecture, kernels.on(x.device), context.rope[self._layer]
        if a.qk_norm == "each head":
            gains = [self._shared(gain, context) for gain in (self.query_norm, self.key_norm)]
            if a.norm_offset or a.query_scale != 1:
                gains = [(gains[0].float() + a.norm_offset) * a.query_scale, gains[1].float() + a.norm_offset]
            if rope and rope[0].shape[2] == a.head_size:
                return ops.head_norms_and_rope(x, gains, len(self._queries), a.norm_eps, *rope)
            x = ops.head_norms(x, gains, len(self._queries), a.norm_eps)
        return apply_rope(x, *rope) if rope else x

    def _normed_over_all_heads(self, qkv: Tensor) -> Tensor:
        (query, key, value), ranks = qkv.split_with_sizes(self._widths, 1), self._ranks
        squares = torch.stack([x.float().square().mean(1, keepdim=True) for x in (query, key)]) / ranks.size
        if ranks.size > 1:
            squares = used_in_part(
                tensor_parallel.reduce_from_tensor_model_parallel_region(squares, group=ranks.group), ranks
            )
        scales = (squares + self._architecture.norm_eps).rsqrt()
        normed = query * scales[0] * self.query_norm, key * scales[1] * self.key_norm
        return torch.cat([*(x.to(qkv.dtype) for x in normed), value], 1)

    def _whole_heads(self, qkv: Tensor) -> Tensor:
        """This rank's heads, from the shards of all ranks."""
        every = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(qkv, group=self._ranks.group)
        parts = every.unflatten(1, (self._ranks.size, -1)).split_with_sizes(self._widths, 2)
        wanted = zip(parts, (self._queries, self._keys, self._keys), self._head_sizes, strict=True)
        return torch.cat([x.flatten(1)[:, heads.start * size : heads.stop * size] for x, heads, size in wanted], 1)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size = cos.shape[2]
    if size < x.shape[2]:
        return torch.cat([apply_rope(x[:, :, :size], cos, sin), x[:, :, size:]], 2)
    return kernels.on(x.device).rope(x, cos, sin)
