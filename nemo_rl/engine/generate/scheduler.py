"""Decides which rows each forward pass of decoding takes. Every rank of a replica comes to the same decisions."""

from collections import deque

from nemo_rl.engine.generate.block_pool import BlockPool, blocks_for
from nemo_rl.engine.generate.generation import Generation
from nemo_rl.engine.generate.lockstep import NextPasses, agree
from nemo_rl.engine.generate.model_runner import ModelRunner, Pending
from nemo_rl.engine.model.stage import Stage
from nemo_rl.errors import UserError
from nemo_rl.models import budgets
from nemo_rl.models.budgets import BLOCK_TOKENS
from nemo_rl.types.sampler import Completion, Request, Sampling

_CACHED_PER_NEW_TOKEN = 8  # a pass that goes on from the KV cache gathers that many tokens in the memory of a new one


class Scheduler:
    """Admits rows while their blocks fit, and preempts the newest when blocks run out.

    A finished row is parked with its blocks, so that the next turn of its episode reads only the new tokens. Parked
    rows are the first to lose their blocks. A row that has lost them reads all its tokens again. Its noise depends only
    on its seed and the position, so the size of the cache changes no sample.
    """

    def __init__(
        self, runner: ModelRunner, stage: Stage, blocks: int, slots: int, prefill_tokens: int, sampling: Sampling
    ) -> None:
        self._runner, self._pool, self._capacity = runner, BlockPool(blocks), blocks * BLOCK_TOKENS
        self._prefill_tokens, self._sampling = prefill_tokens, sampling
        self._stages = stage.topology.pipeline.size
        if self._stages == 1:  # the same rows can be queued for several passes
            self._burst, self._depth = stage.kernels.decode_burst, stage.kernels.queued_bursts
        else:  # a pipeline keeps one pass in each stage
            self._burst, self._depth = 1, self._stages
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, None] = {}  # in the order in which they were admitted
        self._parked: dict[int, Generation] = {}  # by episode
        self._queued: deque[tuple[list[Generation], Pending]] = deque()
        self._free_slots = list(range(slots, 0, -1))
        self._slots, self._experts = slots, stage.topology.expert_hosts
        self._is_recurrent = bool(stage.architecture.delta_net)
        self.passes, self.idle = 0, True

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._queued)

    def submit(self, request: Request) -> None:
        row = Generation(request)
        if (length := row.length + row.tokens_left) > self._capacity:
            raise UserError(f"an episode may reach {length:,} tokens. Raise generation.max_cache_tokens to hold that.")
        if not (earlier := self._parked.pop(request.episode, None)):
            self._waiting.append(row)
            return
        # The newest token has not been through the model yet.
        row.slot, row.blocks, row.cached = earlier.slot, earlier.blocks, earlier.length - earlier.queued - 1
        if earlier.finish == "length" and row.length == earlier.length:  # it only paused, and its token is in place
            self._running[row] = None
        else:
            self._waiting.appendleft(row)

    def release(self, episode: int) -> None:
        if row := self._parked.pop(episode, None):
            self._free(row)

    def advance(self) -> list[tuple[int, Completion]]:
        finished = self._collect() if len(self._queued) == self._depth else []
        if not (finished and self._experts is None) and not self._launch(expects_more=True).passes and self._queued:
            finished += self._collect()
        return finished

    def finish(self) -> None:
        while self._launch(expects_more=False).expects_more:
            pass

    def _launch(self, expects_more: bool) -> NextPasses:
        """Queue the next passes. Gives this replica's own work, and whether any replica expects more."""
        resuming = bool(self._waiting and self._waiting[0].blocks)
        admitted = self._admitted(resuming)
        rows, passes = ([], 1) if admitted else self._grown()
        own = NextPasses(len(rows), passes, bool(admitted), expects_more)
        agreed = agree(own, self._experts)
        self.idle = not (agreed.passes or self._queued)
        if admitted:
            self._queue(admitted, self._runner.resume(admitted) if resuming else self._runner.prefill(admitted), 1)
        elif agreed.passes:
            pending = self._runner.decode(rows, agreed)
            if rows:
                self._queue(rows, pending, agreed.passes)
            else:  # it only serves the replicas that share its experts
                pending()
        return own._replace(expects_more=agreed.expects_more)

    def _admitted(self, resuming: bool) -> list[Generation]:
        """The next rows that fit in a prefill: those that go on from their blocks, or else new ones."""
        slots = len(self._free_slots) + len(self._parked)
        if self._running and not resuming and slots < min(self._slots // 8, len(self._waiting)):
            return []  # too few to be worth a pass
        rows: list[Generation] = []
        prompts, tokens, entries = set[bytes](), 0, []
        while self._waiting and bool(self._waiting[0].blocks) == resuming and len(rows) < budgets.MAX_DECODE_ROWS:
            row, prompt = self._waiting[0], self._waiting[0].request.prompt
            if resuming:
                tokens += row.length - row.cached + row.cached // _CACHED_PER_NEW_TOKEN
            else:
                tokens += row.length - len(prompt) * (prompt.tobytes() in prompts)
            held = len(row.blocks)
            if (rows and tokens > self._prefill_tokens) or not self._admit(row):
                break
            entries += [(row.slot, *entry) for entry in enumerate(row.blocks[held:], held)]
            rows.append(self._waiting.popleft())
            prompts.add(prompt.tobytes())
        self._runner.add_blocks(entries)
        return rows

    def _admit(self, row: Generation) -> bool:
        """Give it a slot and the blocks for its tokens, if those can be had."""
        prompt, count = row.request.prompt, blocks_for(row.length)
        # The running rows are left room to grow: more if this one has been preempted, or it soon would be again.
        room = min(4 * len(self._running), len(self._running) + blocks_for(row.length - len(prompt)))
        while True:
            held = row.blocks or self._pool.shared_prefix(prompt)
            if count - len(held) + room <= self._pool.free and (row.blocks or self._free_slots):
                break
            if not (self._evict_parked() or (not self._running and self._evict_waiting(spared=row))):
                return False
        if row.blocks:
            row.blocks += self._pool.take(count - len(held))
        else:
            row.slot, row.blocks = self._free_slots.pop(), self._pool.allocate(prompt, held, count)
            row.cached = len(held) * BLOCK_TOKENS
        self._running[row] = None
        return True

    def _evict_parked(self) -> bool:
        if found := bool(self._parked):
            self._free(self._parked.popitem()[1])
        return found

    def _evict_waiting(self, spared: Generation | None = None) -> bool:
        if row := next((row for row in reversed(self._waiting) if row.blocks and row is not spared), None):
            self._free(row)
        return bool(row)

    def _grown(self) -> tuple[list[Generation], int]:
        """The rows to decode, with blocks for so many passes. None if queued passes may free blocks first."""
        while True:
            if not (rows := self._decodable_rows()):
                return [], 0
            passes = min(self._burst, *(row.tokens_left for row in rows))
            needs = [max(0, blocks_for(row.length + passes - 1) - len(row.blocks)) for row in rows]
            if sum(needs) <= self._pool.free:
                break
            if self._evict_parked():
                continue
            if self._queued:
                return [], 0
            if not self._evict_waiting():
                self._free(newest := self._running.popitem()[0])
                self._waiting.appendleft(newest)
        entries = []
        for row, count in zip(rows, needs, strict=True):
            for block in self._pool.take(count):
                entries.append((row.slot, len(row.blocks), block))
                row.blocks.append(block)
        self._runner.add_blocks(entries)
        return rows, passes

    def _decodable_rows(self) -> list[Generation]:
        """In a pipeline a row is in one pass at a time, and a pass takes one stage's part of the rows."""
        rows = [row for row in self._running if row.tokens_left and not (row.queued and self._stages > 1)]
        # The rows of a group then stand side by side, so that attention can read their prompt once.
        return sorted(rows[: -(-len(self._running) // self._stages)], key=lambda row: row.request.episode)

    def _queue(self, rows: list[Generation], pending: Pending, passes: int) -> None:
        for row in rows:
            row.queued += passes
        self._queued.append((rows, pending))
        self.passes += passes

    def _collect(self) -> list[tuple[int, Completion]]:
        """Wait for the oldest passes. A row that they finish may be in later ones, whose tokens for it are dropped."""
        (rows, pending), finished = self._queued.popleft(), list[tuple[int, Completion]]()
        for row, (tokens, logprobs) in zip(rows, pending().permute(2, 1, 0).tolist(), strict=True):
            if not row.finish:
                row.extend(tokens, logprobs, self._sampling)
                if row.finish:
                    del self._running[row]
                    self._runner.keep_routes(row)
                    if self._is_recurrent and row.overran:  # its state has moved on, and cannot be cut back
                        self._free(row)
                    else:
                        self._parked[row.request.episode] = row
                    finished.append((row.request.episode, row.completion()))
        return finished

    def _free(self, row: Generation) -> None:
        """Queued passes may still write its blocks, but they run before any pass of the next row that takes those."""
        self._pool.release(row.blocks)
        self._free_slots.append(row.slot)
        row.blocks = []
