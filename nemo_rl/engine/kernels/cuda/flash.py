"""Attention over a packed sequence by FlashAttention, and over its long rows by cuDNN where that is faster.

Segments that share a prefix attend to their own tokens in one call, and together to the prefix in another. The two are
merged by their log-normalizers, so the prefix's keys are not copied for each segment. A sink joins the same merge.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding_bag, pad, scaled_dot_product_attention

from nemo_rl.engine.kernels.attention import Segment

LONG_ROW = 4096  # tokens, from which cuDNN's lead pays for a call of its own and for padding

type _Upload = Callable[..., Tensor]


class FlashAttention:
    def __init__(self, segments: Sequence[Segment], window: int | None, upload: _Upload, cudnn: bool = False) -> None:
        def is_long(segment: Segment) -> bool:
            return cudnn and not (window or len(segment.prefix)) and len(segment.tokens) >= LONG_ROW

        self._batches: list[_Segments | None] = []  # of neighbouring segments, or None for one long row
        self._sizes: list[int] = []
        for long, members in groupby(segments, is_long):
            for batch in [[segment] for segment in members] if long else [list(members)]:
                self._batches.append(None if long else _Segments(batch, window, upload))
                self._sizes.append(batch[-1].tokens.stop - batch[0].tokens.start)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        parts = zip(self._batches, *(self._split(x) for x in (query, key, value)), strict=True)
        outputs = [batch(q, k, v, key, value, sinks) if batch else _by_cudnn(q, k, v) for batch, q, k, v in parts]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        x = x if len(x) == sum(self._sizes) else x[: sum(self._sizes)]
        return x.split(self._sizes) if len(self._sizes) > 1 else [x]


def _by_cudnn(*qkv: Tensor) -> Tensor:
    """cuDNN builds a kernel for each length, so rows are padded to one of 16 lengths in each doubling."""
    length = len(qkv[0])
    padding = -length % (1 << max(0, length.bit_length() - 5))
    query, key, value = ((pad(x, (0, 0, 0, 0, 0, padding)) if padding else x)[None].transpose(1, 2) for x in qkv)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        output = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return output[0].transpose(0, 1)[:length]


class _Call:
    """One call of PyTorch's FlashAttention, whose public wrapper has other arguments in each release.

    With more keys than queries its causal mask aligns with the last key. Its log-normalizers are [heads, T].
    """

    def __init__(self, queries: list[int], keys: list[int], causal: bool, window: int | None, upload: _Upload) -> None:
        starts = (upload(np.cumsum([0, *sizes]), np.int32) for sizes in (queries, keys))
        self._arguments = (*starts, max(queries), max(keys), 0.0, causal)
        self._window = {"window_size_left": window - 1, "window_size_right": 0} if window else {}

    def forward(self, *qkv: Tensor) -> tuple[Tensor, ...]:
        """The output, its log-normalizers, and two tensors for `backward`."""
        return torch.ops.aten._flash_attention_forward(*qkv, *self._arguments, False, **self._window)[:4]

    def backward(self, *tensors: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Given the merged output and log-normalizers, it gives this call's part of the merged gradients."""
        return torch.ops.aten._flash_attention_backward(*tensors, *self._arguments, *state, **self._window)


class _Segments:
    def __init__(self, segments: Sequence[Segment], window: int | None, upload: _Upload) -> None:
        queries = keys = [len(segment.tokens) for segment in segments]
        prefixed = [segment for segment in segments if len(segment.prefix)]
        self._own_keys = self._prefix_keys = None
        if prefixed and window:  # each segment has a copy of no more of its prefix than the window reaches
            seen = [segment.keys[-(len(segment.tokens) + window - 1) :] for segment in segments]
            self._own_keys, keys = _Repeats(np.concatenate(seen), upload), list(map(len, seen))
        elif prefixed:
            groups = [list(group) for _, group in groupby(prefixed, lambda segment: segment.prefix.tobytes())]
            self._prefix_keys = _Repeats(np.concatenate([group[0].prefix for group in groups]), upload)
            rows = np.concatenate([np.arange(s.tokens.start, s.tokens.stop) for s in prefixed])
            self.rows = upload(rows - segments[0].tokens.start)
            sizes = [sum(len(segment.tokens) for segment in group) for group in groups]
            self.prefix = _Call(sizes, [len(group[0].prefix) for group in groups], False, None, upload)
        self.own = _Call(queries, keys, True, window, upload)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """`keys` and `values` are those of the whole packed sequence."""
        if self._own_keys:
            key, value = self._own_keys(keys), self._own_keys(values)
        prefix = (self._prefix_keys(keys), self._prefix_keys(values)) if self._prefix_keys else (None, None)
        return _Merged.apply(self, query, key, value, *prefix, sinks)


class _Merged(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        batch: _Segments,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keys: Tensor | None,
        values: Any,
        sinks: Tensor | None,
    ) -> Tensor:
        output, own, *ctx.own_state = batch.own.forward(query, key, value)
        total = own if sinks is None else torch.logaddexp(own, sinks.float()[:, None])
        if keys is not None:
            other, theirs, *ctx.prefix_state = batch.prefix.forward(query[batch.rows], keys, values)
            merged = torch.logaddexp(total[:, batch.rows], theirs)
            total = total.index_copy(1, batch.rows, merged)
        if total is not own:
            output = output * (own - total).exp().T[:, :, None]
            if keys is not None:
                output.index_add_(0, batch.rows, other * (theirs - merged).exp().T[:, :, None])
            output = output.to(query.dtype)
        ctx.batch = batch
        ctx.save_for_backward(query, key, value, keys, values, sinks, output, total)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, keys, values, sinks, output, total = ctx.saved_tensors
        batch, grad = ctx.batch, grad.contiguous()
        for_query, *for_own = batch.own.backward(grad, query, key, value, output, total, state=ctx.own_state)
        for_prefix, for_sinks = [None, None], None
        if keys is not None:
            rows = batch.rows
            tensors = grad[rows], query[rows], keys, values, output[rows], total[:, rows].contiguous()
            more, *for_prefix = batch.prefix.backward(*tensors, state=ctx.prefix_state)
            for_query.index_add_(0, rows, more)
        if sinks is not None:
            weights = (sinks.float()[:, None] - total).exp()
            for_sinks = -(weights * (grad.float() * output).sum(2).T).sum(1).to(sinks.dtype)
        return None, for_query, *for_own, *for_prefix, for_sinks


class _Repeats:
    """Takes rows of a tensor, some more than once. Indexing would sort the rows again in each backward pass."""

    def __init__(self, index: np.ndarray, upload: _Upload) -> None:
        counts = np.bincount(index)
        self.index, self.order = upload([index, np.argsort(index, kind="stable")])
        self.starts = upload(np.cumsum(counts) - counts)

    def __call__(self, x: Tensor) -> Tensor:
        return _Repeat.apply(x, self)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, repeats: _Repeats) -> Tensor:
        ctx.repeats, ctx.rows = repeats, len(x)
        return x.index_select(0, repeats.index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        sums = embedding_bag(ctx.repeats.order, grad.flatten(1), ctx.repeats.starts, mode="sum")
        return pad(sums, (0, 0, 0, ctx.rows - len(sums))).unflatten(1, grad.shape[1:]), None
