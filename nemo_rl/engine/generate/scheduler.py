"""Decides which rows each forward pass of decoding takes. Every rank of a replica comes to the same decisions."""

from collections import deque
from collections.abc import Iterator, Sequence

from nemo_rl.engine.generate.block_pool import BlockPool, blocks_for
from nemo_rl.engine.generate.generation import Generation
from nemo_rl.engine.generate.model_runner import ModelRunner, Pending
from nemo_rl.engine.model.stage import Stage
from nemo_rl.models import budgets
from nemo_rl.models.budgets import BLOCK_TOKENS
from nemo_rl.types.sampler import Request, Sampling


class Scheduler:
    """Admits rows while their blocks fit, and preempts the newest when blocks run out.

    A preempted row keeps its tokens, and reads them again when it returns. Its noise depends only on its seed and the
    position, so the size of the cache changes no sample.
    """

    def __init__(self, runner: ModelRunner, stage: Stage, blocks: int, prefill_tokens: int, sampling: Sampling) -> None:
        self._runner, self._pool = runner, BlockPool(blocks)
        self._prefill_tokens, self._sampling = prefill_tokens, sampling
        self._stages = stage.topology.pipeline.size
        if self._stages == 1:  # the same rows can be queued for several passes
            self._burst, self._depth = stage.kernels.decode_burst, stage.kernels.queued_bursts
        else:  # a pipeline keeps one pass in each stage
            self._burst, self._depth = 1, self._stages
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, None] = {}  # in the order in which they were admitted
        self._queued: deque[tuple[list[Generation], Pending]] = deque()
        self._free_slots = list(reversed(range(runner.slots)))
        self.passes = 0

    def run(self, requests: Sequence[Request]) -> Iterator[Generation]:
        """Gives each as it finishes."""
        self._waiting.extend(map(Generation, requests))
        while self._waiting or self._running or self._queued:
            if len(self._queued) == self._depth or not (self._prefill() or self._decode()):
                yield from self._collect()

    def _prefill(self) -> bool:
        """Queue a pass over the next rows that fit, once enough slots are free to be worth that."""
        if len(self._free_slots) < min(self._runner.slots // 8, len(self._waiting)):
            return False
        rows: list[Generation] = []
        cached, prompts, tokens = [], set[bytes](), 0
        while self._waiting and self._free_slots and len(rows) < budgets.MAX_DECODE_ROWS:
            row, prompt = self._waiting[0], self._waiting[0].request.prompt
            tokens += len(row.tokens) + len(prompt) * (prompt.tobytes() not in prompts)
            shared, count = self._pool.shared_prefix(prompt), blocks_for(row.length)
            # The running rows are left room to grow: more if this one has been preempted, or it soon would be again.
            room = min(4 * len(self._running), len(self._running) + blocks_for(len(row.tokens)))
            if (rows and tokens > self._prefill_tokens) or count - len(shared) + room > self._pool.free:
                break
            row.slot, row.blocks = self._free_slots.pop(), self._pool.allocate(prompt, shared, count)
            self._running[row] = None
            rows.append(self._waiting.popleft())
            cached.append(len(shared) * BLOCK_TOKENS)
            prompts.add(prompt.tobytes())
        if rows:
            self._runner.add_blocks([(row.slot, *entry) for row in rows for entry in enumerate(row.blocks)])
            self._queue(rows, self._runner.prefill(rows, cached), 1)
        return bool(rows)

    def _decode(self) -> bool:
        """Queue passes over the running rows. False if there are none, or if queued passes may free blocks first."""
        while True:
            if not (rows := self._decodable_rows()):
                return False
            passes = min(self._burst, *map(self._tokens_left, rows))
            needs = [blocks_for(row.length + passes - 1) - len(row.blocks) for row in rows]
            if sum(needs) <= self._pool.free:
                break
            if self._queued:
                return False
            self._release(newest := next(reversed(self._running)))
            self._waiting.appendleft(newest)
        entries = []
        for row, count in zip(rows, needs, strict=True):
            for block in self._pool.take(count):
                entries.append((row.slot, len(row.blocks), block))
                row.blocks.append(block)
        self._runner.add_blocks(entries)
        self._queue(rows, self._runner.decode(rows, passes), passes)
        return True

    def _decodable_rows(self) -> list[Generation]:
        """In a pipeline a row is in one pass at a time, and a pass takes one stage's part of the rows."""
        rows = [row for row in self._running if self._tokens_left(row) and not (row.queued and self._stages > 1)]
        return rows[: -(-len(self._running) // self._stages)]

    def _tokens_left(self, row: Generation) -> int:
        return self._sampling.max_new_tokens - len(row.tokens) - row.queued

    def _queue(self, rows: list[Generation], pending: Pending, passes: int) -> None:
        for row in rows:
            row.queued += passes
        self._queued.append((rows, pending))
        self.passes += passes

    def _collect(self) -> Iterator[Generation]:
        """Wait for the oldest passes. A row that they finish may be in later ones, whose tokens for it are dropped."""
        rows, pending = self._queued.popleft()
        for row, (tokens, logprobs) in zip(rows, pending().permute(2, 1, 0).tolist(), strict=True):
            if not row.finish:
                row.extend(tokens, logprobs, self._sampling)
                if row.finish:
                    self._release(row)
                    yield row

    def _release(self, row: Generation) -> None:
        """Queued passes may still write its blocks, but they run before any pass of the next row that takes those."""
        del self._running[row]
        self._pool.release(row.blocks)
        self._free_slots.append(row.slot)
