"""Seeded property tests of packing and batching."""

import numpy as np
import pytest
import torch

from nemo_rl.batch import Batch, Episode
from nemo_rl.mcore import attention, blocked, packing
from nemo_rl.mcore.packing import Run

SEEDS = range(25)


def random_episodes(rng):
    system = rng.integers(0, 50, rng.choice([1, 40]))
    prompts = [np.r_[system, rng.integers(0, 50, rng.choice([0, rng.integers(30)]))] for _ in range(rng.integers(1, 6))]
    episodes = []
    for _ in range(rng.integers(1, 30)):
        episode = Episode.of(prompts[rng.integers(len(prompts))], rng.integers(0, 50, rng.integers(1, 40)))
        inner = episode.actions[1:-1]
        episode.chosen[inner] = rng.random(len(inner)) < 0.7  # further turns
        episodes.append(Episode(episode.tokens, episode.chosen))
    return episodes


@pytest.mark.parametrize("seed", SEEDS)
def test_each_state_sees_its_own_history_and_nothing_else(seed):
    rng = np.random.default_rng(seed)
    episodes, multiple = random_episodes(rng), int(rng.integers(1, 5))
    run, states = packing.pack(episodes, multiple)
    histories = [episode.tokens[:action].tolist() for episode in episodes for action in episode.actions]
    tokens, positions = run.tokens, run.positions
    for state, history in zip(states, histories, strict=True):
        (segment,) = (s for s in run.segments if state in s.tokens)
        seen = [*segment.prefix, *range(segment.tokens.start, state + 1)]
        assert (tokens[seen].tolist(), positions[seen].tolist()) == (history, list(range(len(history))))
    prompts = list({tuple(e.prompt) for e in episodes})
    needed = sum(map(len, prompts)) + sum(len(e.tokens) - len(e.prompt) - 1 for e in episodes)
    common = max(n for n in range(min(map(len, prompts)) + 1) if len({prompt[:n] for prompt in prompts}) == 1)
    if common >= 16 and 10 * common * (len(prompts) - 1) >= needed:
        needed -= common * (len(prompts) - 1)
    assert run.length == -(-needed // multiple) * multiple


@pytest.mark.parametrize("seed", SEEDS)
def test_a_plan_has_each_episode_once_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    episodes = random_episodes(rng)
    budget, replicas, stages = (int(rng.integers(1, high)) for high in (300, 6, 4))
    plans = packing.plan(episodes, budget, replicas, stages)
    batches = [rows for plan in plans for rows in plan]
    assert len(plans) == replicas
    assert sorted(row for rows in batches for row in rows) == list(range(len(episodes)))
    for rows in batches:
        assert len(rows) == 1 or packing.pack([episodes[row] for row in rows])[0].length <= budget


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pair_stays_together_and_in_order_even_with_more_ranks_than_rows(seed):
    rng, episodes = np.random.default_rng(seed), []
    for row in range(rng.integers(1, 12)):
        prompt = [*[7] * (seed % 2 * 20), *[rng.integers(3)] * 4]
        episodes += [Episode.of(prompt, np.ones(rng.integers(1, 30)), row=row, rival=rival) for rival in (False, True)]
    budget, replicas, stages = (int(rng.integers(1, high)) for high in (200, 16, 4))
    made = packing.plan(episodes, budget, replicas, stages)
    batches = [rows for plan in made for rows in plan]
    assert sorted(row for rows in batches for row in rows) == list(range(len(episodes)))
    assert all(
        rows[1::2] == [row + 1 for row in rows[::2]] and not any(row % 2 for row in rows[::2]) for rows in batches
    )
    sizes = [[packing.pack([episodes[row] for row in rows])[0].length for rows in plan] for plan in made]
    loads, every = list(map(sum, sizes)), [size for own in sizes for size in own]
    want = [len(every), np.minimum(every, budget).mean() / budget, np.mean(loads) / max(loads)]
    assert list(packing.measures(episodes, made, budget).values()) == pytest.approx(want)
    parts = Batch.of(episodes).split(int(rng.integers(1, 20)))
    assert all(len(part) == 2 * part.total_rows and not part.episodes[0].rival for part in parts)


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
    run, _ = packing.pack(random_episodes(np.random.default_rng(seed)))
    torch.manual_seed(seed)
    query, key, value = qkv = [torch.randn(run.length, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    visible = torch.zeros(run.length, run.length, dtype=torch.bool)
    for segment in run.segments:
        for place in segment.tokens:
            visible[place, [*segment.prefix, *range(segment.tokens.start, place + 1)][-(window or 999) :]] = True
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) / 8**0.5
    want = torch.einsum(
        "hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), value.repeat_interleave(2, 1)
    )
    ours, grad = attention.over(run.segments, False, torch.device("cpu"), [window])(0, *qkv), torch.randn_like(want)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, qkv, grad)) for x in (ours, want)))


def test_attention_work_follows_the_segments_and_not_the_run(monkeypatch):
    pairs, sdpa = [], attention.scaled_dot_product_attention

    def counted(query, key, *rest, **options):
        pairs.append(len(query) * query.shape[2] * key.shape[2])
        return sdpa(query, key, *rest, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", counted)
    monkeypatch.setattr(blocked, "suits", lambda *_: False)  # as on a GPU
    run, lengths = Run(), [500, *[16] * 200]
    for length in lengths:
        run.add(np.zeros(length))
    attention.over(run.segments, False, torch.device("cpu"))(0, *torch.zeros(3, run.length, 1, 4))
    assert sum(pairs) == sum(length**2 for length in lengths)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_shares_of_any_split_add_up_to_the_mean(seed):
    rng = np.random.default_rng(seed)
    batch = Batch.of(random_episodes(rng))
    values, rows = torch.tensor(rng.normal(size=batch.mask.shape)), torch.tensor(rng.normal(size=len(batch)))
    batch = batch.add(values=values.masked_fill(~batch.mask, torch.nan), rows=rows)
    splits = np.array_split(rng.permutation(len(batch)), rng.integers(1, len(batch) + 1))
    shares = [batch.share(split.tolist(), torch.device("cpu")) for split in splits]
    assert sum(share.token_mean(share["values"]) for share in shares) == pytest.approx(values[batch.mask].mean())
    assert sum(share.row_mean(share["rows"]) for share in shares) == pytest.approx(rows.mean())
    assert [e for part in batch.split(int(rng.integers(1, 40))) for e in part.episodes] == batch.episodes


def test_one_token_of_loss_four_and_three_of_none_make_one():
    batch = Batch.of([Episode.of([1], [5]), Episode.of([1], [5, 6, 7])]).add(
        loss=torch.tensor([[4.0, 9, 9], [0, 0, 0]])
    )
    shares = [batch.share([row], torch.device("cpu")) for row in (0, 1)]
    assert sum(share.token_mean(share["loss"]) for share in shares) == 1
