"""Episodes as flat runs of tokens, with no padding, and each shared prompt or start of all prompts once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nemo_rl.batch import Episode
from nemo_rl.parameters import pipeline_depth

Plan = list[list[list[int]]]  # for each data-parallel replica its micro-batches, as lists of episode indices

_NOTHING = np.empty(0, np.int64)
# A smaller stem saves less than it costs to gather its keys for each prompt.
_STEM_TOKENS, _STEM_SHARE = 16, 0.1


@dataclass(frozen=True, eq=False)
class Segment:
    """Tokens that attend causally to each other, and to all the places in `prefix`."""

    tokens: range
    prefix: np.ndarray

    @property
    def keys(self) -> np.ndarray:
        return np.concatenate([self.prefix, np.arange(self.tokens.start, self.tokens.stop)])


class Run:
    """A flat run of tokens, built segment by segment."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.length = 0
        self._tokens: list[np.ndarray] = []

    def add(self, tokens: np.ndarray, prefix: np.ndarray = _NOTHING) -> np.ndarray:
        """The place of each of `tokens`, of which the first are in the run already, at `prefix`."""
        segment = Segment(range(self.length, self.length + len(tokens) - len(prefix)), prefix)
        if segment.tokens:
            self.segments.append(segment)
            self._tokens.append(tokens[len(prefix) :])
            self.length = segment.tokens.stop
        return segment.keys

    def fill(self, count: int) -> None:
        """Tokens that nothing reads, in segments no longer than the last, as attention may pad the others to them."""
        piece = len(self.segments[-1].tokens)
        for done in range(0, count, piece):
            self.add(np.zeros(min(piece, count - done), np.int32))

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate(self._tokens)

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(len(s.tokens)) + len(s.prefix) for s in self.segments])


def by_prompt(prompts: Sequence[np.ndarray]) -> list[list[int]]:
    """The indices of equal prompts, in order of first appearance."""
    groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        groups[prompt.tobytes()].append(index)
    return list(groups.values())


def stem(prompts: Sequence[np.ndarray], tokens: int) -> np.ndarray:
    """What all prompts start with, such as a system prompt, if that is worth sharing in a run of so many `tokens`."""
    start = min(prompts, key=len)
    for prompt in prompts:
        if len(differences := np.flatnonzero(prompt[: len(start)] != start)):
            start = start[: differences[0]]
        if len(start) < _STEM_TOKENS or len(start) * (len(prompts) - 1) < _STEM_SHARE * tokens:
            return start[:0]
    return start


def pack(episodes: Sequence[Episode], multiple: int = 1) -> tuple[Run, np.ndarray]:
    """The run, and for each chosen token, episode after episode, the place in it that predicts the token.

    An episode's last token predicts nothing and is left out. Filler makes the length divide by `multiple`.
    """
    run = Run()
    states: list[np.ndarray] = [np.empty(0)] * len(episodes)
    layout = _layout(episodes)
    shared = run.add(layout.stem)
    for group in layout.groups:
        prefix = run.add(episodes[group[0]].prompt, shared) if len(group) > 1 else shared
        for index in group:
            (first, _), *later = episodes[index].sequences
            places = [run.add(first, prefix)]
            for tokens, common in later:
                places.append(run.add(tokens, places[-1][:common]))
            # The last token of each sequence has no place, as it predicts nothing.
            states[index] = np.concatenate([np.append(own, -1) for own in places])[episodes[index].actions - 1]
    run.fill(-run.length % multiple)
    return run, np.concatenate(states)


class _Layout(NamedTuple):
    groups: list[list[int]]  # of episodes with one prompt
    stem: np.ndarray
    length: int  # of the run


def _layout(episodes: Sequence[Episode]) -> _Layout:
    prompts = [episode.prompt for episode in episodes]
    groups = by_prompt(prompts)
    distinct = [prompts[group[0]] for group in groups]
    tokens = sum(map(len, distinct)) + sum(episode.packed_length for episode in episodes) - sum(map(len, prompts))
    start = stem(distinct, tokens)
    return _Layout(groups, start, tokens - len(start) * (len(groups) - 1))


def plan(episodes: Sequence[Episode], max_tokens: int, replicas: int, stages: int) -> Plan:
    """The replicas get even loads, each in enough micro-batches to fill a pipeline.

    A micro-batch is over `max_tokens` only if it is a single episode or pair. A stem counts for each prompt, as
    attention has a copy of its keys for each.
    """
    units = _units(episodes, max_tokens)
    total = sum(size for size, _ in units)
    depth = pipeline_depth(total / replicas, max_tokens, stages)
    if replicas * stages > 1:
        fair = -(-total // (replicas * depth))
        # Whole groups balance well only if there are several for each micro-batch.
        units = _units(episodes, min(max_tokens, fair))
    shares: list[list[tuple[int, list[int]]]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for size, members in sorted(units, key=lambda unit: -unit[0]):
        lightest = loads.index(min(loads))
        shares[lightest].append((size, members))
        loads[lightest] += size
    return [_fill(share, max_tokens, depth) for share in shares]


def measures(episodes: Sequence[Episode], made: Plan, max_tokens: int) -> dict[str, float]:
    """How full the micro-batches are, and the mean replica's load as a share of the heaviest."""
    sizes = [[_layout([episodes[n] for n in rows]).length for rows in own] for own in made]
    loads, count = [sum(own) for own in sizes], sum(map(len, sizes))
    return {
        "batch/micro_batches": count,
        "batch/fill": sum(min(size, max_tokens) for own in sizes for size in own) / (count * max_tokens),
        "batch/balance": sum(loads) / len(loads) / max(loads),
    }


def _units(episodes: Sequence[Episode], limit: int) -> list[tuple[int, list[int]]]:
    """Episodes that share a prompt, cut to `limit`, each unit with its count of tokens."""
    units = []
    for group in by_prompt([episode.prompt for episode in episodes]):
        shared = size = len(episodes[group[0]].prompt)
        members: list[int] = []
        for index in (index for index in group if not episodes[index].rival):
            paired = index + 1 < len(episodes) and episodes[index + 1].rival
            bound = range(index, index + 1 + paired)
            own = sum(episodes[member].packed_length - shared for member in bound)
            if members and size + own > limit:
                units.append((size, members))
                size, members = shared, []
            size += own
            members += bound
        units.append((size, members))
    return units


def _fill(units: list[tuple[int, list[int]]], max_tokens: int, at_least: int) -> list[list[int]]:
    """Put units, largest first, each into the emptiest micro-batch, or a new one if it does not fit."""
    loads = [0] * max(at_least, -(-sum(size for size, _ in units) // max_tokens))
    batches: list[list[int]] = [[] for _ in loads]
    for size, members in units:
        target = loads.index(min(loads))
        if loads[target] and loads[target] + size > max_tokens:
            target = len(loads)
            loads.append(0)
            batches.append([])
        loads[target] += size
        batches[target] += members
    return [batch for batch in batches if batch]
