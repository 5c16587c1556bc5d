"""Causal attention over one long segment on a CPU, as matmuls on blocks of queries.

A block meets only the keys up to its own end, where SDPA works through much of the hidden half, and through all of it
under a mask. The query heads that share a KV head are rows of one matmul. Shapes: Q queries; K keys, of which the
last Q are the queries' own; G query heads to a KV head; D, the head size.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nemo_rl.engine.kernels.attention import Segment
from nemo_rl.engine.kernels.cpu.onednn import matmul

_ROWS = 384  # of a block's scores
_QUERIES = 128  # of a block, at most
_PAIRS = 12_000  # of a query and a key. With fewer for each thread, SDPA's single call wins


def suits(segment: Segment) -> bool:
    return min(len(segment.tokens), _QUERIES) * segment.num_keys >= _PAIRS * torch.get_num_threads()


def attention(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    """[Q, heads, D], from that and two of [K, KV heads, D]. The arithmetic is in fp32."""
    assert sinks is None
    return _Attention.apply(query.float(), key.float(), value.float()).to(query.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, values = (_by_head(x, key.shape[1]) for x in (query * query.shape[2] ** -0.5, key, value))
        ctx.save_for_backward(queries, keys, values)
        output = torch.empty_like(queries)
        for head, rows, seen, probabilities in _blocks(queries, keys, len(query)):
            output[head, rows] = matmul(probabilities, values[head, seen])
        return _by_token(output, len(query))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = ctx.saved_tensors
        grads, for_queries = _by_head(grad, len(keys)), torch.empty_like(queries)
        # Transposed, so that the scores are the second operand, which oneDNN reads in either order.
        for_keys, for_values = keys.new_zeros(2, *keys.mT.shape)
        for head, rows, seen, probabilities in _blocks(queries, keys, len(grad)):
            for_scores = matmul(grads[head, rows], values[head, seen].T)
            torch._softmax_backward_data(for_scores, probabilities, 1, probabilities.dtype, grad_input=for_scores)
            for_queries[head, rows] = matmul(for_scores, keys[head, seen])
            for_keys[head, :, seen].add_(matmul(queries[head, rows].T, for_scores))
            for_values[head, :, seen].add_(matmul(grads[head, rows].T, probabilities))
        for_queries *= queries.shape[2] ** -0.5
        return _by_token(for_queries, len(grad)), for_keys.permute(2, 0, 1), for_values.permute(2, 0, 1)


def _blocks(queries: Tensor, keys: Tensor, length: int) -> Iterator[tuple[int, slice, slice, Tensor]]:
    """For each KV head and block: its rows of `queries`, the keys that it sees, and its softmax over them."""
    group, prefix = queries.shape[1] // length, keys.shape[1] - length
    size = min(_QUERIES, max(1, _ROWS // group))
    for head in range(len(keys)):
        for start in range(0, length, size):
            own = min(size, length - start)
            rows, seen = slice(start * group, (start + own) * group), slice(prefix + start + own)
            scores = matmul(queries[head, rows], keys[head, seen].T)
            scores[:, -own:].add_(_future(size, group)[: own * group, :own])
            yield head, rows, seen, torch.softmax(scores, 1, out=scores)


@cache
def _future(size: int, group: int) -> Tensor:
    return torch.full((size, size), -torch.inf, dtype=torch.float32, device="cpu").triu(1).repeat_interleave(group, 0)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """From [T, heads * G, D] to [heads, T * G, D]."""
    return x.unflatten(1, (heads, -1)).transpose(0, 1).contiguous().flatten(1, 2)


def _by_token(x: Tensor, length: int) -> Tensor:
    return x.unflatten(1, (length, -1)).transpose(0, 1).flatten(1, 2).contiguous()
