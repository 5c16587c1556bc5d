"""Seeded property tests of the paged KV cache's bookkeeping, on a stand-in for the model."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl.engine.generate.block_pool import blocks_for
from nemo_rl.engine.generate.scheduler import Scheduler
from nemo_rl.models.budgets import BLOCK_TOKENS
from nemo_rl.types.sampler import Request, Sampling


class Memory:
    """Plays the runner. It stores in each place of the cache the whole sequence up to there, and checks every read.

    A row's next token is a hash of its sequence and its seed. Passes run only when they are waited for, in order.
    """

    def __init__(self, slots, blocks):
        self.slots, self.blocks = slots, blocks
        self.stored, self.table, self.sequences, self.work = {}, {}, {}, []

    def add_blocks(self, entries):
        assert all(1 <= block <= self.blocks for *_, block in entries)
        self.work.append(lambda: self.table.update({(slot, place): block for slot, place, block in entries}))

    def place(self, slot, position):
        return self.table[slot, position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def sample(self, slot, seed, written):
        sequence = self.sequences[slot]
        self.stored |= {self.place(slot, n): sequence[: n + 1] for n in range(written, len(sequence))}
        assert all(self.stored[self.place(slot, n)] == sequence[: n + 1] for n in range(len(sequence)))
        self.sequences[slot] += (next_token(sequence, seed),)
        return self.sequences[slot][-1]

    def queue(self, run):
        results = []
        self.work.append(lambda: results.append(run()))

        def wait():
            while not results:
                self.work.pop(0)()
            tokens = torch.tensor(results[0], dtype=torch.float32)
            return torch.stack([tokens, -tokens], 1)

        return wait

    def prefill(self, rows):
        about = [(row.slot, row.request.seed, row.cached) for row in rows]
        sequences = {row.slot: tuple(row.sequence.tolist()) for row in rows}
        return self.queue(lambda: self.sequences.update(sequences) or [[self.sample(*row) for row in about]])

    resume = prefill

    def keep_routes(self, row):
        pass

    def decode(self, rows, work):
        passes = work.passes
        about = [(row.slot, row.request.seed, row.length - 1) for row in rows]
        return self.queue(
            lambda: [[self.sample(slot, seed, at + n) for slot, seed, at in about] for n in range(passes)]
        )


def next_token(sequence, seed):
    return hash((seed, *sequence)) % 25


@pytest.mark.parametrize("seed", range(60))
def test_every_row_reads_only_its_own_history_and_no_block_is_leaked(seed):
    rng = np.random.default_rng(seed)
    system, limit = rng.integers(1, 25, rng.integers(30)), int(rng.integers(1, 60))
    prompts = [
        np.r_[system, rng.integers(1, 3, rng.integers(1, 20))].astype(np.int32) for _ in range(rng.integers(1, 7))
    ]
    chosen = [prompts[rng.integers(len(prompts))] for _ in range(rng.integers(1, 40))]
    quota, reply = int(rng.choice([3, 11, 99])), rng.integers(1, 25, rng.integers(1, 12)).tolist()
    blocks = blocks_for(max(map(len, prompts)) + limit) + int(rng.choice([0, 5, 30, 999]))
    stages, burst, queued = [(1, 1, 1), (1, 8, 2), (3, 8, 2)][seed % 3]
    stage = SimpleNamespace(
        topology=SimpleNamespace(pipeline=SimpleNamespace(size=stages), expert_hosts=None),
        architecture=SimpleNamespace(delta_net=seed % 2),
        kernels=SimpleNamespace(decode_burst=burst, queued_bursts=queued),
    )
    runner = Memory(int(rng.choice([3, 16, 99])), blocks)
    scheduler = Scheduler(
        runner, stage, blocks, runner.slots, int(rng.integers(1, 200)), Sampling(limit, eos=frozenset([0]))
    )
    found, resting = [[] for _ in chosen], list(range(len(chosen)))
    while resting or scheduler.busy:  # each pauses after its quota, gets a reply to each EOS, and rests for a while
        for n in [resting.pop() for _ in range(len(resting)) if rng.random() < 0.5]:
            if (left := limit - len(found[n])) > 0:
                scheduler.submit(Request(n, chosen[n], n, min(left, quota), np.array(found[n], np.int32)))
            else:
                scheduler.release(n)
        for n, completion in scheduler.advance() if scheduler.busy else ():
            found[n] += completion.tokens.tolist() + reply * (completion.finish == "eos")
            resting.append(n)
    for n, prompt in enumerate(chosen):
        want = []
        while len(want) < limit:
            want.append(next_token([*prompt.tolist(), *want], n))
            want += reply * (want[-1] == 0)
        assert found[n] == want
    pool = scheduler._pool
    assert not any(map(pool.shared_prefix, prompts))
    assert sorted(pool.take(pool.free)) == list(range(1, blocks + 1))
