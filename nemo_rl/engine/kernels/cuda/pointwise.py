"""SwiGLU, and RoPE with the norms of the heads, each in one pass over memory. They round once, from fp32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def swiglu(x: Tensor) -> Tensor:
    rows, width = len(x), x.shape[1] // 2
    out = x.new_empty(rows, width)
    _swiglu[rows, triton.cdiv(width, _BLOCK)](x.contiguous(), out, width, _BLOCK)
    return out


def swiglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    (rows, width), out = grad.shape, x.new_empty(x.shape)
    _swiglu_backward[rows, triton.cdiv(width, _BLOCK)](grad.contiguous(), x.contiguous(), out, width, _BLOCK)
    return out


class RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return rope(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return rope(grad, cos, sin, direction=-1.0), None, None


class NormedRoPE(torch.autograd.Function):
    """RMSNorm of each head, then RoPE. It keeps only its input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, query_gain: Tensor, key_gain: Tensor, queries: int, eps: float, *angles: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, query_gain, key_gain)
        ctx.about = queries, eps, angles
        return rope(x, angles[0], angles[1], norm=(query_gain, key_gain, queries, eps))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, *gains), (queries, eps, angles) = ctx.saved_tensors, ctx.about
        (tokens, heads, size), out = x.shape, x.new_empty(x.shape)
        for_gains, block = x.new_empty(tokens, 2, size, dtype=torch.float32), triton.next_power_of_2(size // 2)
        sizes = heads, size // 2, _BLOCK // 2 // block, block, queries, eps
        _normed_rope_backward[tokens,](
            grad.contiguous(), x, *angles, *gains, out, for_gains, *x.stride(), *sizes, num_warps=2
        )
        return out, *for_gains.sum(0).to(gains[0].dtype), None, None, None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor, direction: float = 1.0, norm: tuple[Any, ...] | None = None) -> Tensor:
    """`norm` is the gains of the queries and of the keys, the number of query heads, and epsilon."""
    tokens, heads, size = x.shape
    out = x.new_empty(x.shape)
    block = triton.next_power_of_2(size // 2)
    together = _BLOCK // 2 // block
    grid = tokens, triton.cdiv(heads, together)
    sizes = heads, size // 2, together, block
    _rope[grid](x, cos, sin, out, direction, *x.stride(), *sizes, *norm or (None, None, 0, 0.0), num_warps=2)
    return out


@triton.jit
def _swiglu(x: tl.tensor, out: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    places, real = 2 * row * width + columns, columns < width
    gate, inner = tl.load(x + places, real).to(tl.float32), tl.load(x + places + width, real).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * inner, real)


@triton.jit
def _swiglu_backward(grad: tl.tensor, x: tl.tensor, out: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    places, real = 2 * row * width + columns, columns < width
    gate, inner = tl.load(x + places, real).to(tl.float32), tl.load(x + places + width, real).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    passed = tl.load(grad + row * width + columns, real).to(tl.float32) * sigmoid
    tl.store(out + places, passed * inner * (1 + gate * (1 - sigmoid)), real)
    tl.store(out + places + width, passed * gate, real)


@triton.jit
def _rope(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    direction: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    stride: tl.tensor,
    heads: tl.constexpr,
    half: tl.constexpr,
    together: tl.constexpr,
    block: tl.constexpr,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    queries: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, block)[None, :]
    head = tl.program_id(1) * together + tl.arange(0, together)[:, None]
    real, angles = (head < heads) & (pairs < half), (2 * token + 1) * half + pairs  # the sines there are unsigned
    c = tl.load(cos + angles, pairs < half).to(tl.float32)
    s = tl.load(sin + angles, pairs < half).to(tl.float32) * direction
    x += token * token_stride + head.to(tl.int64) * head_stride + pairs * stride
    first, second = tl.load(x, real, 0.0).to(tl.float32), tl.load(x + half * stride, real, 0.0).to(tl.float32)
    if queries > 0:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * half) + eps)
        first *= scale * _gains(query_gain, key_gain, head < queries, pairs, pairs < half)
        second *= scale * _gains(query_gain, key_gain, head < queries, half + pairs, pairs < half)
    out += (token * heads + head) * 2 * half + pairs
    tl.store(out, first * c - second * s, real)
    tl.store(out + half, second * c + first * s, real)


@triton.jit
def _normed_rope_backward(
    grad: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    out: tl.tensor,
    for_gains: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    stride: tl.tensor,
    heads: tl.constexpr,
    half: tl.constexpr,
    together: tl.constexpr,
    block: tl.constexpr,
    queries: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, block)[None, :]
    c = tl.load(cos + (2 * token + 1) * half + pairs, pairs < half, 0.0).to(tl.float32)
    s = tl.load(sin + (2 * token + 1) * half + pairs, pairs < half, 0.0).to(tl.float32)
    query_first, query_second = tl.zeros((together, block), tl.float32), tl.zeros((together, block), tl.float32)
    key_first, key_second = tl.zeros((together, block), tl.float32), tl.zeros((together, block), tl.float32)
    for start in range(0, heads, together):
        head = start + tl.arange(0, together)[:, None]
        real, is_query = (head < heads) & (pairs < half), head < queries
        given = x + token * token_stride + head.to(tl.int64) * head_stride + pairs * stride
        first = tl.load(given, real, 0.0).to(tl.float32)
        second = tl.load(given + half * stride, real, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * half) + eps)
        first, second, places = first * scale, second * scale, (token * heads + head) * 2 * half + pairs
        one = tl.load(grad + places, real, 0.0).to(tl.float32)
        other = tl.load(grad + places + half, real, 0.0).to(tl.float32)
        one, other = one * c + other * s, other * c - one * s
        query_first += tl.where(is_query, one * first, 0.0)
        query_second += tl.where(is_query, other * second, 0.0)
        key_first += tl.where(is_query, 0.0, one * first)
        key_second += tl.where(is_query, 0.0, other * second)
        one *= _gains(query_gain, key_gain, is_query, pairs, pairs < half)
        other *= _gains(query_gain, key_gain, is_query, half + pairs, pairs < half)
        along = tl.sum(one * first + other * second, 1)[:, None] / (2 * half)
        tl.store(out + places, scale * (one - first * along), real)
        tl.store(out + places + half, scale * (other - second * along), real)
    for_gains += 4 * half * token + pairs
    tl.store(for_gains, tl.sum(query_first, 0)[None, :], pairs < half)
    tl.store(for_gains + half, tl.sum(query_second, 0)[None, :], pairs < half)
    tl.store(for_gains + 2 * half, tl.sum(key_first, 0)[None, :], pairs < half)
    tl.store(for_gains + 3 * half, tl.sum(key_second, 0)[None, :], pairs < half)


@triton.jit
def _gains(
    for_queries: tl.tensor, for_keys: tl.tensor, is_query: tl.tensor, columns: tl.tensor, real: tl.tensor
) -> tl.tensor:
    gains = tl.where(is_query, tl.load(for_queries + columns, real, 0.0), tl.load(for_keys + columns, real, 0.0))
    return gains.to(tl.float32)
