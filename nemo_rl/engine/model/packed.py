"""A packed sequence: many sequences end to end with no padding, in which a shared prefix stands once."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from nemo_rl.engine.kernels.attention import Segment

_NO_PREFIX = np.empty(0, np.int64)
# A shorter shared prefix saves less than it costs to gather its keys for each prompt.
_LEAST_PREFIX_TOKENS, _LEAST_PREFIX_FRACTION = 16, 0.1


class PackedSequence:
    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.length = 0
        self._tokens: list[np.ndarray] = []

    def add(self, tokens: np.ndarray, prefix: np.ndarray = _NO_PREFIX) -> np.ndarray:
        """Gives the index of each of `tokens`. The first of them are packed already, at the indices `prefix`."""
        segment = Segment(range(self.length, self.length + len(tokens) - len(prefix)), prefix)
        if segment.tokens:
            self.segments.append(segment)
            self._tokens.append(tokens[len(prefix) :])
            self.length = segment.tokens.stop
        return segment.keys

    def pad(self, count: int) -> None:
        """Tokens that nothing reads, in segments no longer than the last, as attention may pad the others to them."""
        size = len(self.segments[-1].tokens)
        for done in range(0, count, size):
            self.add(np.zeros(min(size, count - done), np.int32))

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate(self._tokens)

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(len(s.prefix), s.num_keys) for s in self.segments])


def group_by_prompt(prompts: Sequence[np.ndarray]) -> list[list[int]]:
    """The indices of equal prompts, in order of first appearance."""
    groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        groups[prompt.tobytes()].append(index)
    return list(groups.values())


def shared_prefix(prompts: Sequence[np.ndarray], tokens: int) -> np.ndarray:
    """What all prompts start with, such as a system prompt, if it is worth sharing among so many packed `tokens`."""
    prefix = min(prompts, key=len)
    for prompt in prompts:
        if len(differences := np.flatnonzero(prompt[: len(prefix)] != prefix)):
            prefix = prefix[: differences[0]]
        if len(prefix) < _LEAST_PREFIX_TOKENS or len(prefix) * (len(prompts) - 1) < _LEAST_PREFIX_FRACTION * tokens:
            return prefix[:0]
    return prefix
