"""A batch of episodes with named columns. Shapes: B episodes; A trained tokens, padded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nemo_rl.types.episode import Episode

_CHUNK_ELEMENTS = 1 << 20  # of a chunk's columns, with their padding


class Ragged(list[np.ndarray]):
    """A column with no padding: for each episode, an array with a value for each of its trained tokens."""


@dataclass(frozen=True)
class Batch:
    """A column is [B], [B, A] or any shape that starts with B. Position j belongs to the j-th trained token.

    Per-token columns are kept `Ragged`, and are padded only when they are read. A is the length of the longest
    episode, except that a part of a batch keeps the whole batch's A if it has a column that is padded already.

    The means divide by the counts of the whole update, even in a micro-batch, so that their sum over all
    micro-batches and ranks is the update's mean.
    """

    episodes: Sequence[Episode]
    width: int  # A
    total_tokens: int
    total_rows: int  # a pair counts once
    columns: dict[str, Tensor | Ragged] = field(default_factory=dict)
    device: torch.device = field(default=torch.device("cpu"))

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        lengths = [episode.num_trained for episode in episodes]
        return cls(episodes, max(lengths), sum(lengths), sum(not episode.rejected for episode in episodes))

    def __len__(self) -> int:
        return len(self.episodes)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(column := self.columns[name], Ragged):
            padded = np.zeros((len(self), self.width), column[0].dtype)
            for row, values in zip(padded, column, strict=True):
                row[: len(values)] = values
            column = self.columns[name] = torch.from_numpy(padded).to(self.device, non_blocking=True)
        return column

    @cached_property
    def lengths(self) -> Tensor:
        """[B]: the number of trained tokens in each episode."""
        lengths = torch.tensor([episode.num_trained for episode in self.episodes], device="cpu")
        return lengths.to(self.device, non_blocking=True)

    @cached_property
    def mask(self) -> Tensor:
        """[B, A], false for padding."""
        return torch.arange(self.width, device=self.device) < self.lengths[:, None]

    def add(self, **columns: Tensor | Ragged) -> Self:
        return replace(self, columns=self.columns | columns)

    def pad(self, values: Tensor) -> Tensor:
        """One value for each trained token, episode after episode, as [B, A] with zeros for padding."""
        # Not `masked_scatter`, whose backward pass waits for a GPU.
        places = self.mask.flatten().nonzero_static(size=len(values))[:, 0]
        return values.new_zeros(self.mask.numel()).index_copy(0, places, values).view(self.mask.shape)

    def per_token(self, values: Tensor) -> Ragged:
        """Each episode's value, from [B], for all of its tokens. That takes no memory until it is read."""
        repeated = np.broadcast_to(values.numpy()[:, None], (len(self), self.width))
        return Ragged(row[: episode.num_trained] for row, episode in zip(repeated, self.episodes, strict=True))

    def take(self, rows: Sequence[int]) -> Self:
        """Some of the episodes, as an update of their own."""
        index = list(rows)
        columns = {
            name: Ragged(column[row] for row in index) if isinstance(column, Ragged) else column[index]
            for name, column in self.columns.items()
        }
        part = self.of([self.episodes[row] for row in index])
        padded = any(isinstance(column, Tensor) and column.dim() > 1 for column in columns.values())
        return replace(part, width=self.width if padded else part.width, columns=columns)

    def split(self, parts: int) -> list[Self]:
        """At most `parts` minibatches of neighbouring episodes, even in size."""
        starts = [number for number, episode in enumerate(self.episodes) if not episode.rejected]
        cuts = [group[0] for group in np.array_split(starts, min(parts, len(starts)))]
        return [self.take(range(start, end)) for start, end in pairwise([*cuts, len(self)])]

    def micro_batch(self, rows: Sequence[int], device: torch.device) -> Self:
        """Some of the episodes, whose means still divide by the counts of this update."""
        part = self.take(rows)
        columns = {
            name: column if isinstance(column, Ragged) else column.to(device, non_blocking=True)
            for name, column in part.columns.items()
        }
        return replace(self, episodes=part.episodes, width=part.width, columns=columns, device=device)

    def chunks(self) -> Iterator[tuple[list[int], Self]]:
        """Micro-batches of episodes of like length, with their rows. They have little padding, but split up pairs."""
        order = sorted(range(len(self)), key=lambda row: -self.episodes[row].num_trained)
        while order:
            count = max(1, _CHUNK_ELEMENTS // self.episodes[order[0]].num_trained)
            rows, order = order[:count], order[count:]
            yield rows, self.micro_batch(rows, self.device)

    def add_by_chunk(self, function: Callable[[Self], dict[str, Tensor]]) -> Self:
        """Add the [B, A] columns that `function` computes episode by episode, without padding the whole batch."""
        found: dict[str, dict[int, np.ndarray]] = {}
        for rows, chunk in self.chunks():
            for name, padded in function(chunk).items():
                unpadded = np.split(padded[chunk.mask].numpy(), chunk.lengths.cumsum(0)[:-1].tolist())
                found.setdefault(name, {}).update(zip(rows, unpadded, strict=True))
        return self.add(**{name: Ragged(by_row[row] for row in range(len(self))) for name, by_row in found.items()})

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

    def exact_row_sums_of(self, name: str) -> Tensor:
        """`exact_row_sum` of a per-token column, without padding the whole batch."""
        sums = torch.empty(len(self), dtype=torch.float32, device=self.device)
        for rows, chunk in self.chunks():
            sums[rows] = chunk.exact_row_sum(chunk[name])
        return sums

    def row_average(self, values: Tensor) -> Tensor:
        return self.row_sum(values) / self.lengths

    def sides(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Of a batch of pairs: the values of the chosen completions, and those of the rejected ones."""
        return values[0::2], values[1::2]

    def token_mean(self, values: Tensor) -> Tensor:
        return self.row_sum(values).sum() / self.total_tokens

    def row_mean(self, values: Tensor) -> Tensor:
        return values.sum() / self.total_rows

    def variance_and_mean(self, name: str) -> tuple[float, float]:
        """Of a per-token column, over the whole batch."""
        moments = torch.zeros(2, dtype=torch.float64, device=self.device)
        for _, chunk in self.chunks():
            values = chunk[name].double()
            moments += torch.stack([chunk.token_mean(values), chunk.token_mean(values**2)])
        mean, square = moments.tolist()
        return max(0.0, square - mean**2), mean
