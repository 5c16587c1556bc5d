"""Context parallelism. Rank r of C has the tokens r, r + C, ... of a packed sequence, so all have like work.

A mixer needs all tokens but only some heads, so around it the ranks trade tokens for heads, as in DeepSpeed-Ulysses
(Jacobs et al. 2023, arXiv:2309.14509). The heads need not divide evenly, and a rank may get none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.engine.parallel.collectives import Group


def divide_heads(heads: int, ranks: int) -> list[range]:
    return [range(heads * rank // ranks, heads * (rank + 1) // ranks) for rank in range(ranks)]


def kv_heads_for(queries: range, group: int) -> Sequence[int]:
    """Those that some query heads use, `group` to each. If they do not use them alike, one for each query head."""
    each = [head // group for head in queries]
    distinct = sorted(set(each))
    return distinct if len({each.count(head) for head in distinct}) == 1 else each


def to_heads(x: Tensor, heads: Sequence[Sequence[int]], ranks: Group) -> Tensor:
    """From this rank's tokens, [T / C, all heads, ...], to all tokens, [T, its heads, ...]."""
    by_head, own = x.transpose(0, 1), len(heads[ranks.rank])
    if (order := [head for theirs in heads for head in theirs]) != list(range(len(by_head))):
        by_head = torch.stack([by_head[head] for head in order])
    received = ranks.all_to_all(by_head, [len(theirs) for theirs in heads], [own] * ranks.size)
    return received.unflatten(0, (ranks.size, own)).movedim(2, 0).flatten(0, 1).contiguous()


def to_tokens(x: Tensor, heads: Sequence[Sequence[int]], ranks: Group) -> Tensor:
    """The inverse of `to_heads`, for heads that each belong to one rank."""
    by_rank = x.unflatten(0, (len(x) // ranks.size, ranks.size)).movedim(0, 2).flatten(0, 1)
    return ranks.all_to_all(by_rank, [x.shape[1]] * ranks.size, [len(theirs) for theirs in heads]).transpose(0, 1)


def nothing(like: Tensor, *inputs: Tensor) -> Tensor:
    """The result of a rank with no heads. It depends on the inputs, so the rank joins their backward all-to-alls."""
    return like + sum(x.sum().to(like.dtype) for x in inputs)


def attention(attend: Callable[..., Tensor], ranks: Group) -> Callable[..., Tensor]:
    def spread(layer: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        queries = divide_heads(query.shape[1], ranks.size)
        keys = [kv_heads_for(own, query.shape[1] // key.shape[1]) for own in queries]
        query, key, value = to_heads(query, queries, ranks), to_heads(key, keys, ranks), to_heads(value, keys, ranks)
        own = queries[ranks.rank]
        sinks = None if sinks is None else sinks[own.start : own.stop]
        return to_tokens(attend(layer, query, key, value, sinks) if own else nothing(query, key, value), queries, ranks)

    return spread


def recurrence(recur: Callable[..., Tensor], ranks: Group, value_size: int) -> Callable[..., Tensor]:
    def spread(layer: int, x: Tensor, conv: Tensor, gates: Tensor) -> Tensor:
        heads = divide_heads(x.shape[1], ranks.size)
        own, x, gates = heads[ranks.rank], to_heads(x, heads, ranks), to_heads(gates, heads, ranks)
        if not own:
            return to_tokens(nothing(x.new_empty(len(x), 0, gates.shape[3], value_size), x, gates), heads, ranks)
        return to_tokens(recur(layer, x, conv[own.start : own.stop], gates), heads, ranks)

    return spread


class LabelShard:
    """Which of a micro-batch's N labels this rank predicts. Ranks pad their parts to one length, of at least 1."""

    def __init__(self, logit_indices: np.ndarray, ranks: Group, upload: Callable[..., Tensor]) -> None:
        parts = [np.flatnonzero(logit_indices % ranks.size == rank) for rank in range(ranks.size)]
        self._ranks, size = ranks, max(map(len, parts))
        self.own = np.pad(parts[ranks.rank], (0, size - len(parts[ranks.rank])))
        places = np.empty(len(logit_indices), np.int64)
        for rank, part in enumerate(parts):
            places[part] = rank * size + np.arange(len(part))
        self._places = upload(places) if ranks.size > 1 else None

    def gather(self, values: Tensor) -> Tensor:
        """[N, ...] on every rank. Each then computes the same loss, and passes back only its own part's gradient."""
        return values if self._places is None else _Gather.apply(values, self._ranks)[self._places]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Group) -> Tensor:
        ctx.ranks = ranks
        ctx.set_materialize_grads(False)
        return ranks.all_gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.chunk(ctx.ranks.size)[ctx.ranks.rank], None
