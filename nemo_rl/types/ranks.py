"""How code above the engine spreads work over the ranks. Every rank must make the same calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Ranks(Protocol):
    rank: int
    size: int

    def barrier(self) -> None:
        """Wait for all ranks, however long they take."""

    def gather[Item](self, value: Item) -> list[Item]:
        """Every rank's value, which should be small."""

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Run item i on rank i modulo `size`, and give every rank all results, which should be small.

        A `UserError` on one rank is raised on all.
        """

    def share_arrays(self, own: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Give every rank the one-dimensional arrays of all ranks. Each travels once, with no padding."""


class Replicas(NamedTuple):
    members: Sequence[Sequence[int]]  # the ranks of each replica
    own: int  # the replica that this rank belongs to
    ranks: Ranks  # of that replica
    reports: bool  # whether this rank is the one that tells the others what its replica has sampled


def owned_ranges(count: int, ranks: int, group_size: int = 1) -> list[range]:
    """For each rank that has any, the samples that it owns, among `count`. A group has one owner."""
    groups = count // group_size
    cuts = np.array_split(range(groups), min(groups, ranks))
    return [range(own[0] * group_size, (own[-1] + 1) * group_size) for own in cuts]
