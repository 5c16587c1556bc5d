"""What an attention kernel is given. Queries, keys and values are [T, heads, head size]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

type PackedAttention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Causal attention over the segments of a packed sequence. It takes queries, keys, values and any sinks.

A sink is a further logit in a head's softmax, which has no value. Keys after the last segment serve only as prefixes.
"""

type Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Takes the layer's number on this stage, and then the same."""

type Windows = Sequence[int | None]  # the sliding window of each layer of the stage


@dataclass(frozen=True, eq=False)
class Segment:
    """Tokens of a packed sequence that attend causally to each other, and to all the indices in `prefix`."""

    tokens: range
    prefix: np.ndarray

    @property
    def keys(self) -> np.ndarray:
        return np.concatenate([self.prefix, np.arange(self.tokens.start, self.tokens.stop)])

    @property
    def num_keys(self) -> int:
        return len(self.prefix) + len(self.tokens)


class DecodeStep(NamedTuple):
    """One new token for each of B rows, whose earlier keys and values are in the paged KV cache."""

    # Each layer's keys, then its values, as [tokens, KV heads, head size]; or a delta net's two states, by slot.
    cache: Sequence[Tensor]
    addresses: Tensor  # of those tensors. A CUDA graph reads them from here, so the cache may move between replays.
    block_table: Tensor  # [slots, blocks]
    slots: Tensor  # [B]: each row's line of the block table
    positions: Tensor  # [B]
    members: Tensor  # [B]: its number among the neighbouring rows that have its prompt
    shared: Tensor  # [B]: the length of that prompt, or 0 if no neighbour has it
    longest: int  # no row has more keys than this
    windows: Windows


def effective_window(window: int | None, keys: int) -> int | None:
    """None if it is too wide to matter."""
    return window if window and window < keys else None
