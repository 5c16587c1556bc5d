"""Dividing episodes among replicas and micro-batches, and packing each micro-batch into one sequence."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nemo_rl.engine.model.packed import PackedSequence, group_by_prompt, shared_prefix
from nemo_rl.models.parameters import pipeline_depth
from nemo_rl.types.episode import Episode

Plan = list[list[list[int]]]  # for each data-parallel replica its micro-batches, as lists of episode indices
_Unit = tuple[int, list[int]]  # a count of tokens, and episodes with one prompt that stay together


def pack(episodes: Sequence[Episode], multiple: int = 1) -> tuple[PackedSequence, np.ndarray]:
    """Also gives the logit indices: for each trained token, episode after episode, the token that predicts it.

    An episode's last token predicts nothing and is left out. Padding makes the length divide by `multiple`.
    """
    packed = PackedSequence()
    logit_indices: list[np.ndarray] = [np.empty(0)] * len(episodes)
    sharing = _sharing(episodes)
    shared = packed.add(sharing.prefix)
    for group in sharing.groups:
        prefix = packed.add(episodes[group[0]].prompt, shared) if len(group) > 1 else shared
        for index in group:
            (first, _), *later = episodes[index].sequences
            indices = [packed.add(first, prefix)]
            for tokens, common in later:
                indices.append(packed.add(tokens, indices[-1][:common]))
            # The last token of each sequence has no index, as it predicts nothing.
            logit_indices[index] = np.concatenate([np.append(own, -1) for own in indices])[episodes[index].actions - 1]
    packed.pad(-packed.length % multiple)
    return packed, np.concatenate(logit_indices)


class _Sharing(NamedTuple):
    groups: list[list[int]]  # of episodes with one prompt
    prefix: np.ndarray  # of all prompts
    length: int  # of the packed sequence


def _sharing(episodes: Sequence[Episode]) -> _Sharing:
    prompts = [episode.prompt for episode in episodes]
    groups = group_by_prompt(prompts)
    distinct = [prompts[group[0]] for group in groups]
    tokens = sum(map(len, distinct)) + sum(episode.packed_length for episode in episodes) - sum(map(len, prompts))
    prefix = shared_prefix(distinct, tokens) if len(distinct) > 1 else distinct[0][:0]
    return _Sharing(groups, prefix, tokens - len(prefix) * (len(groups) - 1))


def plan(episodes: Sequence[Episode], max_tokens: int, replicas: int, stages: int) -> Plan:
    """The replicas get even loads, in equally many micro-batches, and enough to fill a pipeline.

    A micro-batch is over `max_tokens` only if it is a single episode or pair, and empty only if its replica has too
    few of those. Skipped episodes are in none. A shared prefix counts for each prompt, as attention has a copy of its
    keys for each.
    """
    if not (units := _units(episodes, max_tokens)):
        return [[[]] for _ in range(replicas)]
    total = sum(size for size, _ in units)
    depth = pipeline_depth(total / replicas, max_tokens, stages)
    if replicas * stages > 1:
        fair = -(-total // (replicas * depth))
        # Whole groups balance well only if there are several for each micro-batch.
        units = _units(episodes, min(max_tokens, fair))
    assigned: list[list[_Unit]] = [[] for _ in range(replicas)]
    loads = [(0, replica) for replica in range(replicas)]
    for unit in sorted(units, key=lambda unit: -unit[0]):
        load, lightest = loads[0]
        assigned[lightest].append(unit)
        heapq.heapreplace(loads, (load + unit[0], lightest))
    made = [_fill(own, max_tokens, min(depth, max(map(len, assigned)))) for own in assigned]
    while (most := max(map(len, made))) > min(map(len, made)):
        made = [
            own if len(own) == most else _fill(units, max_tokens, most)
            for own, units in zip(made, assigned, strict=True)
        ]
    return made


def metrics(episodes: Sequence[Episode], made: Plan, max_tokens: int) -> dict[str, float]:
    """How full the micro-batches are, and the mean replica's load as a fraction of the heaviest."""
    sizes = [[_sharing([episodes[n] for n in rows]).length for rows in own if rows] for own in made]
    loads, count = [sum(own) for own in sizes], sum(map(len, sizes))
    if not count:
        return {}
    return {
        "batch/micro_batches": count,
        "batch/fill": sum(min(size, max_tokens) for own in sizes for size in own) / (count * max_tokens),
        "batch/balance": sum(loads) / len(loads) / max(loads),
    }


def _units(episodes: Sequence[Episode], limit: int) -> list[_Unit]:
    """The episodes of each prompt, split into units of at most `limit` tokens. A pair is never split."""
    units = []
    for equal in group_by_prompt([episode.prompt for episode in episodes]):
        if not (group := [index for index in equal if not episodes[index].skipped]):
            continue
        shared = size = len(episodes[group[0]].prompt)
        members: list[int] = []
        for index in (index for index in group if not episodes[index].rejected):
            paired = index + 1 < len(episodes) and episodes[index + 1].rejected
            bound = range(index, index + 1 + paired)
            own = sum(episodes[member].packed_length - shared for member in bound)
            if members and size + own > limit:
                units.append((size, members))
                size, members = shared, []
            size += own
            members += bound
        units.append((size, members))
    return units


def _fill(units: list[_Unit], max_tokens: int, at_least: int) -> list[list[int]]:
    """Put units, largest first, each into the emptiest micro-batch, or a new one if it does not fit."""
    needed = -(-sum(size for size, _ in units) // max_tokens)
    batches: list[list[int]] = [[] for _ in range(max(at_least, min(needed, len(units))))]
    loads = [(0, number) for number in range(len(batches))]
    for size, members in units:
        if loads[0][0] and loads[0][0] + size > max_tokens:
            heapq.heappush(loads, (0, len(batches)))
            batches.append([])
        load, emptiest = loads[0]
        heapq.heapreplace(loads, (load + size, emptiest))
        batches[emptiest] += members
    return batches
