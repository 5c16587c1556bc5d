"""A lane: rows that are decoded together. A pipeline has one for each stage, to keep them all busy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.mcore.attention import Attend
from nemo_rl.mcore.cache import Cache
from nemo_rl.mcore.graphs import Recorder
from nemo_rl.mcore.kernels import upload
from nemo_rl.mcore.model import Stage
from nemo_rl.mcore.packing import Run, stem
from nemo_rl.mcore.sampling import draw
from nemo_rl.policy import Reply, Sampling, Steer

_BURST = 8  # steps that a GPU takes before the host looks for finished rows


@dataclass(eq=False)
class Row:
    prompt: np.ndarray
    stream: int
    kind: int  # the same for rows with the same prompt
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    reply: Reply | None = None

    @property
    def cached(self) -> int:
        """How many of its tokens the cache holds, which is also the position of the newest."""
        return len(self.prompt) + len(self.tokens) - 1

    def extend(self, tokens: list[float], logprobs: list[float], sampling: Sampling) -> None:
        """Take tokens up to the one that ends the reply."""
        for token, logprob in zip(map(int, tokens), logprobs, strict=True):
            if logprob != logprob:
                raise UserError("the model's logits are not finite, so it cannot be sampled. Lower optim.lr.")
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if token in sampling.eos:
                finish: Any = "eos"
            elif sampling.stop and sampling.stop(self.tokens):
                finish = "stop"
            elif len(self.tokens) == sampling.max_new_tokens:
                finish = "length"
            else:
                continue
            self.reply = Reply(np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32), finish)
            return


class Lane:
    """Row i is in slot i. Every stage keeps the same rows; the last draws tokens and tells the others."""

    def __init__(
        self, stage: Stage, slots: int, length: int, sampling: Sampling, steer: Steer | None, recorder: Recorder | None
    ) -> None:
        self.slots = slots
        self.rows: list[Row] = []
        self._stage, self._sampling, self._steer, self._recorder = stage, sampling, steer, recorder
        self._topology, self._device = stage.topology, stage.topology.device
        self._cache = Cache(stage, slots, length)
        self._state = torch.zeros(5, slots, dtype=torch.int64, device=self._device)  # token, position, stream, kin
        self._drawn = torch.zeros(2, slots, dtype=torch.float32, device=self._device)  # token, log-prob
        self._replays: dict[int, Callable[[], None]] = {}
        self._pending: tuple[Sequence[Row], Tensor, Any] | None = None
        self._sending: tuple[Any, Tensor] | None = None

    def admit(self, groups: Sequence[Sequence[Row]]) -> None:
        """Read each group's prompt once, and draw the first token of each of its rows."""
        run, device = Run(), self._device
        rows = [row for group in groups for row in group]
        prompts = [group[0].prompt for group in groups]
        shared = run.add(stem(prompts, sum(map(len, prompts))))
        places = [run.add(prompt, shared) for prompt in prompts]
        run.fill(self._filler(run.length))
        owners = [number for number, group in enumerate(groups) for _ in group]
        attend = self._cache.prefilling(run, [places[owner] for owner in owners], len(self.rows))
        ends = [own[-1] for own in places] + [0] * self._filler(len(places))
        wanted = upload(ends, device) if self._topology.pipeline.last else None
        x = self._forward(upload(run.tokens, device), upload(run.positions, device), attend, wanted)
        if self._topology.pipeline.last:
            logits = self._logits(x)[upload(owners, device)]
            streams, positions = upload([[row.stream for row in rows], [row.cached for row in rows]], device)
            self._record(*draw(logits, streams, positions, self._sampling))
        self.rows += rows
        self._announce(rows, self._drawn[None, :, : len(rows)])

    def advance(self) -> None:
        """Draw the next token of every row, or on a GPU with no pipeline the next few."""
        rows, count, steps = list(self.rows), len(self.rows), 1
        if self._device.type != "cpu" and self._topology.pipeline.size == 1:
            steps = min(_BURST, self._sampling.max_new_tokens - max(len(row.tokens) for row in rows))
        # A graph has one shape, so there are a few sizes, and idle slots compute nothing of use.
        size = max(16, 1 << (count - 1).bit_length()) if self._recorder else count + self._filler(count)
        size = min(size, self.slots)
        first = {row.kind: slot for slot, row in reversed(list(enumerate(rows)))}
        state = [(row.tokens[-1], row.cached, row.stream, first[row.kind], len(row.prompt)) for row in rows]
        self._state[:, :size] = upload(state + [(0,) * 5] * (size - count), self._device).T
        drawn = []
        for _ in range(steps):
            if not self._recorder:
                self._step(size, max(row.cached for row in rows) + steps)
            elif size in self._replays:
                self._replays[size]()
            else:
                self._replays[size] = self._recorder.run_and_record(lambda: self._step(size, self._cache.length))
            drawn.append(self._drawn[:, :count].clone())
        self._announce(rows, torch.stack(drawn))

    def settle(self) -> None:
        """Wait for the tokens last drawn, and close up the slots of the rows that they finish."""
        if self._pending is None:
            return
        (rows, drawn, broadcast), self._pending = self._pending, None
        if broadcast:
            broadcast.wait()
        if self._sending:
            self._sending[0].wait()
            self._sending = None
        for row, (tokens, logprobs) in zip(rows, drawn.permute(2, 1, 0).tolist(), strict=True):
            row.extend(tokens, logprobs, self._sampling)
        for slot in reversed(range(len(self.rows))):
            if self.rows[slot].reply:
                last = self.rows.pop()
                if slot < len(self.rows):
                    self.rows[slot] = last
                    self._cache.move(len(self.rows), slot, last.cached)

    def _filler(self, rows: int) -> int:
        """Under a sixteenth more, so that sizes recur. A CPU prepares kernels for each, which fragments its heap."""
        return -rows % (1 << max(0, rows.bit_length() - 5)) if self._device.type == "cpu" else 0

    def _step(self, size: int, longest: int) -> None:
        """Reads and writes fixed memory, and never waits for the device."""
        tokens, positions, streams = self._state[:3, :size]
        x = self._forward(tokens, positions, self._cache.stepping(positions, self._state[3:, :size], longest))
        if self._topology.pipeline.last:
            drawn, logprobs = draw(self._logits(x), streams, positions, self._sampling)
            self._record(drawn, logprobs)
            tokens.copy_(drawn)
            positions += 1

    def _record(self, tokens: Tensor, logprobs: Tensor) -> None:
        self._drawn[0, : len(tokens)] = tokens  # exact in fp32 up to 16 million ids
        self._drawn[1, : len(tokens)] = logprobs

    def _forward(self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None) -> Tensor:
        stage, pipeline = self._stage, self._topology.pipeline
        x = None
        if not pipeline.first:
            x = torch.empty(len(tokens), stage.architecture.hidden, dtype=stage.dtype, device=self._device)
            dist.recv(x, pipeline.peer(pipeline.rank - 1), pipeline.group)
        x = stage.decode(x, tokens, positions, attend, wanted)
        if not pipeline.last:
            self._sending = dist.isend(x, pipeline.peer(pipeline.rank + 1), pipeline.group), x
        return x

    def _logits(self, x: Tensor) -> Tensor:
        states = self._stage.final_states(self._stage.decoder.final_layernorm(x))
        return self._steer(states) if self._steer else states.logits(states.hidden)

    def _announce(self, rows: Sequence[Row], drawn: Tensor) -> None:
        """Start sending `drawn`, [steps, 2, rows], from the last stage to the others."""
        stages, broadcast = self._topology.stages, None
        if stages.size > 1:
            drawn = drawn.cpu().contiguous() if stages.last else torch.empty(drawn.shape, device="cpu")
            broadcast = dist.broadcast(drawn, stages.peer(-1), stages.group, async_op=True)
        self._pending = rows, drawn, broadcast
