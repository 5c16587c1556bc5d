"""FlashAttention over a packed sequence."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from nemo_rl.engine.kernels.attention import Segment


class FlashAttention:
    """PyTorch's build of FlashAttention, whose public wrapper has other arguments in each release.

    With more keys than queries its causal mask aligns with the last key.
    """

    def __init__(self, segments: Sequence[Segment], window: int | None, upload: Callable[..., Tensor]) -> None:
        self._window = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        queries = [len(segment.tokens) for segment in segments]
        keys = [segment.num_keys for segment in segments]
        self._starts = (
            upload(np.cumsum([0, *queries]), np.int32),
            upload(np.cumsum([0, *keys]), np.int32),
        )
        self._longest = max(queries), max(keys)
        self._keys = None if keys == queries else _Repeats(np.concatenate([s.keys for s in segments]), upload)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._keys is not None:
            key, value = self._keys(key), self._keys(value)
        forward = torch.ops.aten._flash_attention_forward
        return forward(query, key, value, *self._starts, *self._longest, 0.0, True, False, **self._window)[0]


class _Repeats:
    """Takes every row of a tensor once or more. Indexing would sort the rows again in each backward pass."""

    def __init__(self, index: np.ndarray, upload: Callable[..., Tensor]) -> None:
        counts = np.bincount(index)
        self.index, self.order = upload([index, np.argsort(index, kind="stable")])
        self.starts = upload(np.cumsum(counts) - counts)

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
