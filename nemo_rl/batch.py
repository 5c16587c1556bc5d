"""Episodes, and batches of them.

Shapes: B episodes; A, the most tokens that the policy chose in any of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Episode:
    """Token ids, and which of them the policy chose: never the first, always the last.

    Where a chat template rewrites earlier turns, it is several such sequences, end to end. None attends to another.
    """

    tokens: np.ndarray
    chosen: np.ndarray
    reward: float | None = None
    row: int = 0
    sampled: np.ndarray | None = None  # the sampler's log-probs, for a rollout
    token_rewards: np.ndarray | None = None  # for each chosen token, where `reward` is the sum of several turns'
    rival: bool = False  # the rejected answer of a pair, which stays behind the chosen one
    starts: tuple[int, ...] = ()  # where each sequence after the first begins

    @classmethod
    def of(cls, prompt: np.ndarray | Sequence[int], reply: np.ndarray | Sequence[int], **about: Any) -> Self:
        tokens = np.concatenate([prompt, reply]).astype(np.int32)
        return cls(tokens, np.arange(len(tokens)) >= len(prompt), **about)

    @cached_property
    def actions(self) -> np.ndarray:
        """The positions of the chosen tokens."""
        return np.flatnonzero(self.chosen)

    @property
    def prompt(self) -> np.ndarray:
        return self.tokens[: self.actions[0]]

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


@dataclass(frozen=True)
class Batch:
    """Episodes with named columns, [B] or [B, A]. Column j belongs to the j-th chosen token.

    The means divide by the counts of the whole update, even in a micro-batch. So each is a share,
    and the shares of all micro-batches and ranks add up to the mean.
    """

    episodes: Sequence[Episode]
    mask: Tensor  # [B, A]
    total_tokens: int
    total_rows: int  # a pair counts once
    columns: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        lengths = np.array([len(episode.actions) for episode in episodes])
        mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])
        return cls(episodes, mask, int(lengths.sum()), sum(not episode.rival for episode in episodes))

    def __len__(self) -> int:
        return len(self.episodes)

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def add(self, **columns: Tensor) -> Self:
        return replace(self, columns=self.columns | columns)

    def pad(self, values: Tensor) -> Tensor:
        """One value for each chosen token, episode after episode, as [B, A] with zeros for padding."""
        # Not `masked_scatter`, whose backward pass waits for a GPU.
        places = self.mask.flatten().nonzero_static(size=len(values))[:, 0]
        return values.new_zeros(self.mask.numel()).index_copy(0, places, values).view(self.mask.shape)

    def take(self, rows: Sequence[int]) -> Self:
        """Some of the episodes, as an update of their own. A stays as it is, so a column of any shape stays whole."""
        index = list(rows)
        part = replace(self.of([self.episodes[row] for row in rows]), mask=self.mask[index])
        return part.add(**{name: values[index] for name, values in self.columns.items()})

    def split(self, parts: int) -> list[Self]:
        """At most `parts` updates of neighbouring episodes, even in size."""
        starts = [number for number, episode in enumerate(self.episodes) if not episode.rival]
        cuts = [group[0] for group in np.array_split(starts, min(parts, len(starts)))]
        return [self.take(range(start, end)) for start, end in pairwise([*cuts, len(self)])]

    def share(self, rows: Sequence[int], device: torch.device) -> Self:
        """Some of the episodes, as a micro-batch of this update."""
        part = self.take(rows)
        columns = {name: x.to(device, non_blocking=True) for name, x in part.columns.items()}
        return replace(self, episodes=part.episodes, mask=part.mask.to(device, non_blocking=True), columns=columns)

    @property
    def last(self) -> Tensor:
        """[B, A], true at the final token of each episode."""
        return self.mask & ~self.next(self.mask)

    def next(self, values: Tensor) -> Tensor:
        """The values of the next state, and zero after the final token."""
        return torch.nn.functional.pad((values * self.mask)[:, 1:], (0, 1))

    def discounted_sums(self, terms: Tensor, discount: Tensor | float) -> Tensor:
        """Each token's term plus the discounted sum of those after it. `discount` is a number or [B, 1].

        Each pass doubles the reach, so a row of thousands of tokens takes a dozen passes.
        """
        sums, reach = terms * self.mask, 1
        while reach < sums.shape[1]:
            sums = sums + discount**reach * torch.nn.functional.pad(sums[:, reach:], (0, reach))
            reach *= 2
        return sums

    def row_sum(self, values: Tensor) -> Tensor:
        return torch.where(self.mask, values, 0).sum(1)

    def exact_row_sum(self, values: Tensor) -> Tensor:
        """The same however much padding there is, so that a model and its equal reference differ by exactly 0."""
        return self.row_sum(values.double()).float()

    def row_average(self, values: Tensor) -> Tensor:
        return self.row_sum(values) / self.mask.sum(1)

    def sides(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Of a batch of pairs: the values of the chosen answers, and those of the rejected ones."""
        return values[0::2], values[1::2]

    def token_mean(self, values: Tensor) -> Tensor:
        return self.row_sum(values).sum() / self.total_tokens

    def row_mean(self, values: Tensor) -> Tensor:
        return values.sum() / self.total_rows
