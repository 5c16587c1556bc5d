"""Dividing episodes among replicas and micro-batches, and packing each micro-batch into one sequence."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nemo_rl.engine.model.packed import PackedSequence, group_by_prompt, shared_prefix
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.parameters import pipeline_depth
from nemo_rl.types.episode import Episode

type Plan = list[list[list[int]]]  # for each data-parallel replica its micro-batches, as lists of episode indices


class _Unit(NamedTuple):
    """Episodes with one prompt that stay together."""

    cost: float
    size: int  # in tokens
    members: list[int]


class Packed(NamedTuple):
    sequence: PackedSequence
    logit_indices: np.ndarray  # for each trained token, episode after episode, the token that predicts it
    places: list[np.ndarray]  # for each episode, the index of each token that the model reads


def pack(episodes: Sequence[Episode], multiple: int = 1) -> Packed:
    """An episode's last token predicts nothing and is left out. Padding makes the length divide by `multiple`."""
    packed = PackedSequence()
    logit_indices: list[np.ndarray] = [np.empty(0)] * len(episodes)
    places = logit_indices.copy()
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
            places[index] = np.concatenate(indices)
    packed.pad(-packed.length % multiple)
    return Packed(packed, np.concatenate(logit_indices), places)


def attention_cost(a: Architecture) -> float:
    """The time of one pair of a query and a key, where a token's matmuls take 1.

    Attention runs at about half their rate.
    """
    full = sum(not (a.is_recurrent(layer) or a.window(layer)) for layer in range(a.layers))
    return 4 * a.heads * a.head_size * full / (sum(map(a.active_weights, range(a.layers))) + a.hidden * a.vocabulary)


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


def plan(
    episodes: Sequence[Episode], max_tokens: int, replicas: int, stages: int, attention: float = 0.0, multiple: int = 1
) -> Plan:
    """The replicas get even work, in equally many micro-batches: enough to fill a pipeline, and a `multiple`.

    Work counts tokens, and pairs of them by their `attention_cost`. A micro-batch is over `max_tokens` only if it is a
    single episode or pair, and empty only if its replica has too few of those. Skipped episodes are in none.
    """
    if not (units := _units(episodes, max_tokens, attention)):
        return [[[] for _ in range(multiple)] for _ in range(replicas)]
    total = sum(unit.size for unit in units)
    depth = pipeline_depth(total / replicas, max_tokens, stages)
    if replicas * stages > 1:
        fair = -(-total // (replicas * depth))
        # Whole groups balance well only if there are several for each micro-batch.
        units = _units(episodes, min(max_tokens, fair), attention)
    assigned: list[list[_Unit]] = [[] for _ in range(replicas)]
    loads = [(0.0, replica) for replica in range(replicas)]
    for unit in sorted(units, key=lambda unit: -unit.cost):
        load, lightest = loads[0]
        assigned[lightest].append(unit)
        heapq.heapreplace(loads, (load + unit.cost, lightest))
    count = min(depth, max(map(len, assigned)))
    made: Plan = [[] for _ in assigned]
    while any(len(own) != count or count % multiple for own in made):
        count += -count % multiple
        made = [
            own if len(own) == count else _fill(units, max_tokens, count)
            for own, units in zip(made, assigned, strict=True)
        ]
        count = max(map(len, made))
    return made


def metrics(episodes: Sequence[Episode], made: Plan, max_tokens: int, attention: float = 0.0) -> dict[str, float]:
    """How full the micro-batches are, and the mean replica's work as a fraction of the heaviest."""
    sizes = [[_sharing([episodes[n] for n in rows]).length for rows in own if rows] for own in made]
    if not (count := sum(map(len, sizes))):
        return {}
    pairs = [sum(episodes[n].packed_length ** 2 / 2 for rows in own for n in rows) for own in made]
    loads = [sum(own) + attention * own_pairs for own, own_pairs in zip(sizes, pairs, strict=True)]
    return {
        "batch/micro_batches": count,
        "batch/fill": sum(min(size, max_tokens) for own in sizes for size in own) / (count * max_tokens),
        "batch/balance": sum(loads) / len(loads) / max(loads),
    }


def _units(episodes: Sequence[Episode], limit: int, attention: float) -> list[_Unit]:
    """The episodes of each prompt, split into units of at most `limit` tokens. A pair is never split."""
    found = []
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
                found.append((shared, size, members))
                size, members = shared, []
            size += own
            members += bound
        found.append((shared, size, members))
    return [
        _Unit(
            size + attention * (shared**2 + sum(episodes[n].packed_length ** 2 - shared**2 for n in members)) / 2,
            size,
            members,
        )
        for shared, size, members in found
    ]


def _fill(units: list[_Unit], max_tokens: int, at_least: int) -> list[list[int]]:
    """Put units, costliest first, each into the micro-batch with the least work that has room, or else a new one."""
    count = max(at_least, min(-(-sum(unit.size for unit in units) // max_tokens), len(units)))
    batches: list[list[int]] = [[] for _ in range(count)]
    costs, sizes = np.zeros(count + len(units)), np.zeros(count + len(units), int)
    for unit in units:
        has_room = (sizes[: len(batches)] == 0) | (sizes[: len(batches)] + unit.size <= max_tokens)
        chosen = int(np.where(has_room, costs[: len(batches)], np.inf).argmin()) if has_room.any() else len(batches)
        batches += [[]] * (chosen == len(batches))
        batches[chosen] = batches[chosen] + unit.members
        costs[chosen], sizes[chosen] = costs[chosen] + unit.cost, sizes[chosen] + unit.size
    return batches
