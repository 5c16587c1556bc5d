"""Attention by PyTorch's `scaled_dot_product_attention`, which runs on any device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from nemo_rl.engine.kernels.attention import Attend, DecodeStep, PackedAttention, Segment, effective_window
from nemo_rl.models.budgets import BLOCK_TOKENS

type Upload = Callable[[Any], Tensor]

_GATHER_BYTES = 64 << 20  # of keys that a decoding step copies out of the cache at once


class BucketedAttention:
    """Runs segments of like length as a batch, so that the cost follows the segments and not the packed sequence.

    `special` may give a kernel for a segment, which then has a bucket to itself.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        window: int | None,
        upload: Upload,
        special: Callable[[Segment], PackedAttention | None] = lambda _: None,
    ) -> None:
        buckets: dict[Segment | tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in segments:
            sizes = _length_bucket(len(segment.tokens)), _length_bucket(segment.num_keys)
            buckets[segment if special(segment) else sizes].append(segment)
        queries, keys = [], []
        self._kernels: list[Callable[..., Tensor]] = []
        origin = np.empty(segments[-1].tokens.stop, np.int64)
        done = 0
        for bucket in buckets.values():
            queries.append(_padded([np.arange(s.tokens.start, s.tokens.stop) for s in bucket]))
            keys.append(_padded([s.keys for s in bucket]))
            self._kernels.append(
                special(bucket[0]) or partial(_sdpa, len(bucket), _mask(bucket, keys[-1].shape[1], window, upload))
            )
            for segment in bucket:
                origin[segment.tokens.start : segment.tokens.stop] = done + np.arange(len(segment.tokens))
                done += queries[-1].shape[1]
        self._queries, self._keys = _Gather(queries, upload), _Gather(keys, upload)
        self._origin = _selection(origin, upload)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        buckets = zip(self._kernels, self._queries(query), self._keys(key), self._keys(value), strict=True)
        outputs = [kernel(*qkv, sinks) for kernel, *qkv in buckets]
        return self._origin(torch.cat(outputs) if len(outputs) > 1 else outputs[0])


def _sdpa(
    segments: int, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> Tensor:
    query, key, value = (x.unflatten(0, (segments, -1)).transpose(1, 2) for x in (query, key, value))
    if sinks is not None:
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril() if mask is None else mask
        key, value, mask = _with_sinks(key, value, mask, sinks[:, None, None])
    grouped = query.shape[1] != key.shape[1]
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=grouped)
    return output.transpose(1, 2).flatten(0, 1)


def _with_sinks(key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A further key and value of zeros, to whose score the mask adds the sink."""
    key, value = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (key, value))
    bias = torch.where(mask, 0, -torch.inf).to(key.dtype)
    shape = torch.broadcast_shapes(bias.shape[:-1], sinks.shape[:-1])
    return key, value, torch.cat([bias.expand(*shape, -1), sinks.to(key.dtype).expand(*shape, 1)], -1)


def _length_bucket(length: int) -> int:
    """Segments gain more from a shared call than they lose to its padding, which at most doubles them."""
    return max(length - 1, 63).bit_length()


def _selection(index: np.ndarray, upload: Upload) -> Callable[[Tensor], Tensor]:
    """Takes those rows of a tensor, with no copy if they are its first ones in order."""
    if (index == np.arange(len(index))).all():
        return lambda x: x if len(x) == len(index) else x[: len(index)]
    rows = upload(index)
    return lambda x: x.index_select(0, rows)


class _Gather:
    """Each bucket's rows of a tensor, segment after segment."""

    def __init__(self, indices: list[np.ndarray], upload: Upload) -> None:
        self._sizes = [index.size for index in indices]
        self._select = _selection(np.concatenate([index.ravel() for index in indices]), upload)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return self._select(x).split(self._sizes) if len(self._sizes) > 1 else [self._select(x)]


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Each row filled out with its own last index. No real query sees that far."""
    lengths = np.array([len(row) for row in rows])
    within = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return np.concatenate(rows)[(np.cumsum(lengths) - lengths)[:, None] + within]


def _mask(bucket: list[Segment], keys: int, window: int | None, upload: Upload) -> Tensor | None:
    """SDPA's own causal mask aligns with the first key, which is wrong after a prefix."""
    window = effective_window(window, keys)
    if not (window or any(len(segment.prefix) for segment in bucket)):
        return None
    # A query of the padding stands where the last real one does, so that its window is never empty.
    positions = upload(_padded([np.arange(len(s.tokens)) + len(s.prefix) for s in bucket]))
    behind = positions[:, None, :, None] - torch.arange(keys, device=positions.device)
    return (behind >= 0) & (behind < window) if window else behind >= 0


def decode_attention(step: DecodeStep) -> Attend:
    """Gathers each row's keys and values from their blocks, for a bounded number of rows at a time."""
    positions = step.positions[:, None]
    behind = positions - torch.arange(step.longest, device=positions.device)
    seen = positions - behind.clamp(min=0)  # padding repeats the newest token, since unwritten memory may hold NaN
    blocks = step.block_table[step.slots[:, None], seen // BLOCK_TOKENS]
    indices = blocks.long() * BLOCK_TOKENS + seen % BLOCK_TOKENS
    newest = indices[:, -1].contiguous()
    windows = [effective_window(window, step.longest) for window in step.windows]
    masks = {x: ((behind >= 0) & (behind < (x or step.longest)))[:, None, None] for x in set(windows)}

    def store_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        rows = max(1, _GATHER_BYTES // (step.longest * key[0].nbytes))
        stored = (
            step.cache[2 * layer].index_copy_(0, newest, key),
            step.cache[2 * layer + 1].index_copy_(0, newest, value),
        )
        # The query heads that share a KV head stand in as positions of one head.
        grouped, outputs = query.unflatten(1, (key.shape[1], -1)), []
        chunks = (x.split(rows) for x in (grouped, indices, masks[windows[layer]]))
        for queries, index, mask in zip(*chunks, strict=True):
            gathered = (x.index_select(0, index.flatten()).unflatten(0, index.shape) for x in stored)
            keys, values = (x.transpose(1, 2) for x in gathered)
            seen = keys, values, mask
            if sinks is not None:
                seen = _with_sinks(*seen, sinks.view(key.shape[1], -1, 1))
            outputs.append(scaled_dot_product_attention(queries, *seen))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1, 2)

    return store_and_attend
