"""A delta net over a packed sequence: each segment goes on from the state in which its prefix ends.

Segments are cut into pieces wherever a prefix ends. The pieces form a tree, and each level of it is one kernel call.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

from nemo_rl.engine.kernels.attention import Segment
from nemo_rl.engine.kernels.delta_rule import split_channels
from nemo_rl.engine.kernels.interface import Kernels
from nemo_rl.models.architecture import DeltaNet

type States = tuple[Tensor, Tensor]
"""For N rows: the convolution's last inputs, [N, width - 1, H, channels], and the states, [N, H, R, K, V]."""


class _Piece(NamedTuple):
    tokens: range
    history: np.ndarray  # the inputs that its convolution sees first
    parent: int  # the last token of the piece before it; or at a root, minus one minus the number of its start
    level: int


class PackedRecurrence:
    def __init__(
        self, segments: Sequence[Segment], shape: DeltaNet, kernels: Kernels, ends: Sequence[int] = ()
    ) -> None:
        """`ends` lists the tokens after which states are wanted. Each is the last of a segment."""
        self._shape, self._kernels, self._wants_states = shape, kernels, bool(len(ends))
        pieces, reach, upload = _pieces(segments, shape.conv - 1), shape.conv - 1, kernels.upload
        pieces.sort(key=lambda piece: piece.level)
        tokens = np.concatenate([np.arange(piece.tokens.start, piece.tokens.stop) for piece in pieces])
        seen = [np.r_[piece.history, piece.tokens.start : piece.tokens.stop] for piece in pieces]
        # A piece's first outputs see the piece before it in this list, and are dropped.
        kept = np.flatnonzero(np.concatenate([np.arange(len(own)) >= reach for own in seen])) - reach
        self._seen, self._kept = upload(np.concatenate(seen)), upload(kept)
        self._tokens, self._back = upload(tokens), upload(np.argsort(tokens))
        levels = [[piece for piece in pieces if piece.level == level] for level in range(pieces[-1].level + 1)]
        self._lengths = [[len(piece.tokens) for piece in level] for level in levels]
        places = {piece.tokens[-1]: place for level in levels for place, piece in enumerate(level)}
        self._parents = [upload([places.get(piece.parent, -1 - piece.parent) for piece in level]) for level in levels]
        if self._wants_states:
            numbers = {piece.tokens[-1]: number for number, piece in enumerate(pieces)}
            self._ends = upload([numbers[end] for end in ends])
            self._end_histories = upload([seen[numbers[end]][-reach:] for end in ends])

    def __call__(
        self, x: Tensor, conv: Tensor, gates: Tensor, start: States | None = None
    ) -> tuple[Tensor, States | None]:
        """`start` has the states of each segment whose prefix is in the KV cache. Other roots start from zero."""
        shape, take, per_head = self._shape, self._kernels.take_rows, gates.shape[3]
        history, state = start or (
            x.new_zeros(1, shape.conv - 1, *x.shape[1:]),
            gates.new_zeros(1, x.shape[1], per_head, shape.key_size, shape.value_size),
        )
        inputs = torch.cat([x, history.flatten(0, 1)])
        mixed = conv1d(take(inputs, self._seen).flatten(1).T, conv.flatten(0, 1)[:, None], groups=x[0].numel())
        mixed = silu(take(mixed.T, self._kept)).unflatten(1, x.shape[1:])
        sizes, outputs, states = list(map(sum, self._lengths)), [], []
        levels = zip(
            mixed.split(sizes), take(gates, self._tokens).split(sizes), self._lengths, self._parents, strict=True
        )
        for own, own_gates, lengths, parents in levels:
            qkv = split_channels(own, shape.key_size, per_head)
            output, state = self._kernels.delta_rule(*qkv, own_gates, lengths, take(state, parents))
            outputs.append(output)
            states.append(state)
        ends = (inputs[self._end_histories], torch.cat(states)[self._ends]) if self._wants_states else None
        return take(torch.cat(outputs), self._back), ends


def _pieces(segments: Sequence[Segment], reach: int) -> list[_Piece]:
    """The inputs are the packed tokens, and after them `reach` for each start."""
    length = segments[-1].tokens.stop
    cuts = {int(segment.prefix[-1]) + 1 for segment in segments if len(segment.prefix)}
    by_end: dict[int, _Piece] = {}
    for number, segment in enumerate(segments):
        before = int(segment.prefix[-1]) if len(segment.prefix) else -1
        before = -1 - number if before >= length else before
        first, end = segment.tokens.start, segment.tokens.stop
        for start, stop in pairwise([first, *sorted(cut for cut in cuts if first < cut < end), end]):
            if parent := by_end.get(before):
                history = np.r_[parent.history, parent.tokens.start : parent.tokens.stop][-reach:]
                level = parent.level + 1
            else:
                history, level = length + (-1 - before) * reach + np.arange(reach), 0
            by_end[stop - 1], before = _Piece(range(start, stop), history, before, level), stop - 1
    return list(by_end.values())
