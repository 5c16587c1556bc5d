"""Seeded property tests of packing and batching."""

import numpy as np
import pytest
import torch
from engines import random_episodes

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels import sdpa
from nemo_rl.engine.kernels.cpu import blocked
from nemo_rl.engine.kernels.interface import Kernels
from nemo_rl.engine.model.packed import PackedSequence
from nemo_rl.engine.train import packing
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode

SEEDS = range(25)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_state_sees_its_own_history_and_nothing_else(seed):
    rng = np.random.default_rng(seed)
    episodes, multiple = random_episodes(rng), int(rng.integers(1, 5))
    packed, states, _ = packing.pack(episodes, multiple)
    histories = [episode.tokens[:action].tolist() for episode in episodes for action in episode.actions]
    tokens, positions = packed.tokens, packed.positions
    for state, history in zip(states, histories, strict=True):
        (segment,) = (s for s in packed.segments if state in s.tokens)
        seen = [*segment.prefix, *range(segment.tokens.start, state + 1)]
        assert (tokens[seen].tolist(), positions[seen].tolist()) == (history, list(range(len(history))))
    prompts = list({tuple(e.prompt) for e in episodes})
    needed = sum(map(len, prompts)) + sum(len(e.tokens) - len(e.prompt) - 1 for e in episodes)
    common = max(n for n in range(min(map(len, prompts)) + 1) if len({prompt[:n] for prompt in prompts}) == 1)
    if common >= 16 and 10 * common * (len(prompts) - 1) >= needed:
        needed -= common * (len(prompts) - 1)
    assert packed.length == -(-needed // multiple) * multiple


@pytest.mark.parametrize("seed", SEEDS)
def test_a_plan_has_each_episode_once_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    episodes = random_episodes(rng)
    budget, replicas, stages = (int(rng.integers(1, high)) for high in (300, 6, 4))
    plans = packing.plan(episodes, budget, replicas, stages)
    batches = [rows for plan in plans for rows in plan if rows]
    assert len(plans) == replicas and len(set(map(len, plans))) == 1
    assert any(all(plan) for plan in plans)  # so there are no more fillers than equal counts need
    assert sorted(row for rows in batches for row in rows) == list(range(len(episodes)))
    for rows in batches:
        assert len(rows) == 1 or packing.pack([episodes[row] for row in rows])[0].length <= budget


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pair_stays_together_and_in_order_even_with_more_ranks_than_rows(seed):
    rng, episodes = np.random.default_rng(seed), []
    for row in range(rng.integers(1, 12)):
        prompt = [*[7] * (seed % 2 * 20), *[rng.integers(3)] * 4]
        episodes += [
            Episode.of(prompt, np.ones(rng.integers(1, 30)), row=row, rejected=rejected) for rejected in (False, True)
        ]
    budget, replicas, stages = (int(rng.integers(1, high)) for high in (200, 16, 4))
    made = packing.plan(episodes, budget, replicas, stages)
    batches = [rows for plan in made for rows in plan if rows]
    assert sorted(row for rows in batches for row in rows) == list(range(len(episodes)))
    assert all(
        rows[1::2] == [row + 1 for row in rows[::2]] and not any(row % 2 for row in rows[::2]) for rows in batches
    )
    sizes = [[packing.pack([episodes[row] for row in rows])[0].length for rows in plan if rows] for plan in made]
    loads, every = list(map(sum, sizes)), [size for own in sizes for size in own]
    want = [len(every), np.minimum(every, budget).mean() / budget, np.mean(loads) / max(loads)]
    assert list(packing.metrics(episodes, made, budget).values()) == pytest.approx(want)
    parts = Batch.of(episodes).split(int(rng.integers(1, 20)))
    assert all(len(part) == 2 * part.total_rows and not part.episodes[0].rejected for part in parts)


@pytest.mark.parametrize("seed", range(5))
def test_replicas_get_even_loads(seed):
    rng = np.random.default_rng(seed)
    episodes = [Episode.of([n], np.ones(rng.integers(1, 200))) for n in range(100)]
    loads = [
        sum(len(episodes[row].tokens) - 1 for rows in plan for row in rows)
        for plan in packing.plan(episodes, 999, 4, 2)
    ]
    assert max(loads) <= 1.03 * min(loads)


@pytest.mark.parametrize("window", [None, 1, 7])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("long", [None, 1, 40])  # the size from which a segment goes in blocks
def test_packed_attention_equals_a_softmax_over_each_history(long, seed, window, monkeypatch):
    if long:
        monkeypatch.setattr(blocked, "_PAIRS", long / torch.get_num_threads())
        monkeypatch.setattr(blocked, "_QUERIES", 5)
    packed, *_ = packing.pack(random_episodes(np.random.default_rng(seed)))
    torch.manual_seed(seed)
    query, key, value = qkv = [torch.randn(packed.length, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    visible = torch.zeros(packed.length, packed.length, dtype=torch.bool)
    for segment in packed.segments:
        for place in segment.tokens:
            visible[place, [*segment.prefix, *range(segment.tokens.start, place + 1)][-(window or 999) :]] = True
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) / 8**0.5
    want = torch.einsum(
        "hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), value.repeat_interleave(2, 1)
    )
    ours, grad = kernels.on(torch.device("cpu")).attention(packed.segments, window, False)(*qkv), torch.randn_like(want)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, qkv, grad)) for x in (ours, want)))


def test_attention_work_follows_the_segments_and_not_the_packed_sequence(monkeypatch):
    pairs, real = [], sdpa.scaled_dot_product_attention

    def counted(query, key, *rest, **options):
        pairs.append(len(query) * query.shape[2] * key.shape[2])
        return real(query, key, *rest, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", counted)
    packed, lengths = PackedSequence(), [500, *[16] * 200]
    for length in lengths:
        packed.add(np.zeros(length))
    Kernels(torch.device("cpu")).attention(packed.segments, None, False)(*torch.zeros(3, packed.length, 1, 4))
    assert sum(pairs) == sum(length**2 for length in lengths)
