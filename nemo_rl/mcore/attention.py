"""Causal attention over a packed run of T tokens. Queries, keys and values are [T, heads, head size]."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from nemo_rl.mcore import blocked
from nemo_rl.mcore.kernels import upload
from nemo_rl.mcore.packing import Segment

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes the layer's number on this stage, then queries, keys and values."""

Windows = Sequence[int | None]  # for each layer of the stage


def over(segments: Sequence[Segment], flash: bool, device: torch.device, windows: Windows = (None,)) -> Attend:
    windows = binding(windows, max(len(segment.prefix) + len(segment.tokens) for segment in segments))
    kernel = _Flash if flash else _Bucketed
    kinds: dict[int | None, Attend] = {window: kernel(segments, device, window) for window in set(windows)}
    return kinds[windows[0]] if len(kinds) == 1 else lambda layer, *qkv: kinds[windows[layer]](layer, *qkv)


def binding(windows: Windows, longest: int) -> Windows:
    """With None for each window that is too wide to matter."""
    return [window if window and window < longest else None for window in windows]


class _Flash:
    """PyTorch's build of FlashAttention, whose public wrapper has other arguments in each release.

    With more keys than queries its causal mask aligns with the last key.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device, window: int | None) -> None:
        self._window = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        queries = [len(segment.tokens) for segment in segments]
        keys = [len(segment.tokens) + len(segment.prefix) for segment in segments]
        self._starts = (
            upload(np.cumsum([0, *queries]), device, np.int32),
            upload(np.cumsum([0, *keys]), device, np.int32),
        )
        self._longest = max(queries), max(keys)
        self._keys = None if keys == queries else _Repeats(np.concatenate([s.keys for s in segments]), device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._keys is not None:
            key, value = self._keys(key), self._keys(value)
        forward = torch.ops.aten._flash_attention_forward
        return forward(query, key, value, *self._starts, *self._longest, 0.0, True, False, **self._window)[0]


class _Repeats:
    """Takes every row of a tensor once or more. Indexing would sort the rows again in each backward pass."""

    def __init__(self, index: np.ndarray, device: torch.device) -> None:
        counts = np.bincount(index)
        self.index, self.order = upload([index, np.argsort(index, kind="stable")], device)
        self.starts = upload(np.cumsum(counts) - counts, device)

    def __call__(self, x: Tensor) -> Tensor:
        return _Repeat.apply(x, self)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, repeats: _Repeats) -> Tensor:
        ctx.repeats = repeats
        return x.flatten(1).index_select(0, repeats.index).unflatten(1, x.shape[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        sums = embedding_bag(ctx.repeats.order, grad.flatten(1), ctx.repeats.starts, mode="sum")
        return sums.unflatten(1, grad.shape[1:]), None


class _Bucketed:
    """SDPA on batches of segments of like length, so that cost follows the segments and not the run.

    On a CPU a long segment has a bucket and a kernel to itself.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device, window: int | None) -> None:
        buckets: dict[Segment | tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in segments:
            own, seen = len(segment.tokens), len(segment.tokens) + len(segment.prefix)
            alone = blocked.suits(own, seen, device) and not binding([window], seen)[0]
            buckets[segment if alone else (_size_class(own, device), _size_class(seen, device))].append(segment)
        queries, keys = [], []
        self._kernels: list[Callable[[Tensor, Tensor, Tensor], Tensor]] = []
        origin = np.empty(segments[-1].tokens.stop, np.int64)
        done = 0
        for kind, bucket in buckets.items():
            queries.append(_padded([np.arange(s.tokens.start, s.tokens.stop) for s in bucket]))
            keys.append(_padded([s.keys for s in bucket]))
            if isinstance(kind, Segment):
                self._kernels.append(blocked.attention)
            else:
                self._kernels.append(partial(_sdpa, len(bucket), _mask(bucket, keys[-1].shape[1], window, device)))
            for segment in bucket:
                origin[segment.tokens.start : segment.tokens.stop] = done + np.arange(len(segment.tokens))
                done += queries[-1].shape[1]
        self._queries, self._keys = _Gather(queries, device), _Gather(keys, device)
        self._origin = _selection(origin, device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        buckets = zip(self._kernels, self._queries(query), self._keys(key), self._keys(value), strict=True)
        outputs = [kernel(*qkv) for kernel, *qkv in buckets]
        return self._origin(torch.cat(outputs) if len(outputs) > 1 else outputs[0])


def _sdpa(segments: int, mask: Tensor | None, *qkv: Tensor) -> Tensor:
    query, key, value = (x.unflatten(0, (segments, -1)).transpose(1, 2) for x in qkv)
    grouped = query.shape[1] != key.shape[1]
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=grouped)
    return output.transpose(1, 2).flatten(0, 1)


def _size_class(length: int, device: torch.device) -> int:
    """Short segments gain more from a shared call than they lose to its padding, and on a GPU so do long ones."""
    return -(-length // 32) + 8 if length > 64 and device.type == "cpu" else max(length - 1, 63).bit_length()


def _selection(index: np.ndarray, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Takes those rows of a tensor, with no copy if they are its first ones in order."""
    if (index == np.arange(len(index))).all():
        return lambda x: x if len(x) == len(index) else x[: len(index)]
    rows = upload(index, device)
    return lambda x: x.index_select(0, rows)


class _Gather:
    """Each bucket's rows of a tensor, segment after segment."""

    def __init__(self, indices: list[np.ndarray], device: torch.device) -> None:
        self._sizes = [index.size for index in indices]
        self._select = _selection(np.concatenate([index.ravel() for index in indices]), device)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return self._select(x).split(self._sizes) if len(self._sizes) > 1 else [self._select(x)]


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Each row filled out with its own last index. No real query sees that far."""
    lengths = np.array([len(row) for row in rows])
    within = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return np.concatenate(rows)[(np.cumsum(lengths) - lengths)[:, None] + within]


def _mask(bucket: list[Segment], keys: int, window: int | None, device: torch.device) -> Tensor | None:
    """SDPA's own causal mask aligns with the first key, which is wrong after a prefix."""
    (window,) = binding([window], keys)
    if not (window or any(len(segment.prefix) for segment in bucket)):
        return None
    # A query of the padding stands where the last real one does, so that its window is never empty.
    places = upload(_padded([np.arange(len(s.tokens)) + len(s.prefix) for s in bucket]), device)
    behind = places[:, None, :, None] - torch.arange(keys, device=device)
    return (behind >= 0) & (behind < window) if window else behind >= 0
