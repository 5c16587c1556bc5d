"""An episode: a prompt and what follows it, from the data or from a rollout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Episode:
    """Token ids, and a mask of those that are trained: never the first, always the last.

    Where a chat template rewrites earlier turns, it is several such sequences, end to end. None attends to another.
    """

    tokens: np.ndarray
    loss_mask: np.ndarray
    reward: float | None = None
    row: int = 0
    sampler_logprobs: np.ndarray | None = None  # for each trained token of a rollout
    token_rewards: np.ndarray | None = None  # for each trained token, where `reward` is the sum of several turns'
    rejected: bool = False  # the rejected completion of a pair, which comes straight after the chosen one
    starts: tuple[int, ...] = ()  # where each sequence after the first begins
    member: int = 0  # its number in the group of its row
    truncated: bool = False  # a rollout that reached `generation.max_new_tokens`
    skipped: bool = False  # it adds nothing to the loss, so it counts in the means but never goes through the model

    @classmethod
    def of(cls, prompt: np.ndarray | Sequence[int], completion: np.ndarray | Sequence[int], **about: Any) -> Self:
        tokens = np.concatenate([prompt, completion]).astype(np.int32, copy=False)
        loss_mask = np.ones(len(tokens), bool)
        loss_mask[: len(prompt)] = False
        return cls(tokens, loss_mask, **about)

    @property
    def actions(self) -> np.ndarray:
        """The positions of the trained tokens."""
        return np.flatnonzero(self.loss_mask)

    @cached_property
    def num_trained(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def labels(self) -> np.ndarray:
        return self.tokens[self.loss_mask]

    @cached_property
    def prompt(self) -> np.ndarray:
        return self.tokens[: self.loss_mask.argmax()]

    @cached_property
    def sequences(self) -> list[tuple[np.ndarray, int]]:
        """The tokens of each that the model reads, and how many of those begin the sequence before it too."""
        if not self.starts:
            return [(self.tokens[:-1], 0)]
        read = [tokens[:-1] for tokens in np.split(self.tokens, self.starts)]
        return list(zip(read, [0, *(_common_length(*pair) for pair in pairwise(read))], strict=True))

    @property
    def packed_length(self) -> int:
        """The tokens that go through the model for it."""
        return sum(len(tokens) - shared for tokens, shared in self.sequences) if self.starts else len(self.tokens) - 1

    @property
    def longest(self) -> int:
        """The positions that it needs."""
        return max(len(tokens) for tokens, _ in self.sequences) + 1 if self.starts else len(self.tokens)


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.argmin(np.append(one[:length] == other[:length], False)))


class Work(NamedTuple):
    """What one pass over some episodes needs. A prompt that several share counts once, and skipped ones not at all."""

    tokens: int
    trained: int
    length: float  # of the episode that a token is in, on average

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        kept = [episode for episode in episodes if not episode.skipped]
        prompts = {episode.prompt.tobytes(): len(episode.prompt) for episode in kept}
        lengths = np.array([episode.packed_length for episode in kept], np.int64)
        tokens = int(lengths.sum()) - sum(len(episode.prompt) for episode in kept) + sum(prompts.values())
        return cls(
            tokens, sum(episode.num_trained for episode in kept), int(lengths @ lengths) / max(1, int(lengths.sum()))
        )
