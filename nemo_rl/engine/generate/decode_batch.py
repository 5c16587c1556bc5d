"""Rows that are decoded together. A pipeline has one such batch for each stage, to keep them all busy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.engine.generate.kv_cache import KVCache
from nemo_rl.engine.generate.sampling import draw
from nemo_rl.engine.kernels.attention import Attend
from nemo_rl.engine.kernels.interface import Recorder, Replay
from nemo_rl.engine.model.packed import PackedSequence, shared_prefix
from nemo_rl.engine.model.stage import Stage
from nemo_rl.errors import UserError
from nemo_rl.types.sampler import Completion, Finish, Request, Sampling


@dataclass(eq=False)
class Generation:
    """A request in progress."""

    request: Request
    prompt_id: int  # the same for requests with the same prompt
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None

    @property
    def cached(self) -> int:
        """How many of its tokens the KV cache holds, which is also the position of the newest."""
        return len(self.request.prompt) + len(self.tokens) - 1

    def extend(self, tokens: list[float], logprobs: list[float], sampling: Sampling) -> None:
        """Take tokens up to the one that ends the completion."""
        for token, logprob in zip(map(int, tokens), logprobs, strict=True):
            if logprob != logprob:
                raise UserError("the model's logits are not finite, so it cannot be sampled. Lower optim.lr.")
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if token in sampling.eos:
                self.finish = "eos"
            elif sampling.stop and sampling.stop(self.tokens):
                self.finish = "stop"
            elif len(self.tokens) == sampling.max_new_tokens:
                self.finish = "length"
            if self.finish:
                return

    def completion(self) -> Completion:
        assert self.finish
        return Completion(np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32), self.finish)


class DecodeBatch:
    """Row i is in slot i. Every stage keeps the same rows; the last samples tokens and broadcasts them."""

    def __init__(self, stage: Stage, slots: int, length: int, sampling: Sampling, record: Recorder | None) -> None:
        self.slots = slots
        self.rows: list[Generation] = []
        self._stage, self._sampling, self._record = stage, sampling, record
        self._topology, self._device, self._upload = stage.topology, stage.topology.device, stage.kernels.upload
        self._cache = KVCache(stage, slots, length)
        # A CUDA graph reads and writes fixed buffers. The inputs are each row's newest token, its position, its seed,
        # the slot that owns its prefix and its prompt's length. The outputs are its next token and that one's log-prob.
        self._inputs = torch.zeros(5, slots, dtype=torch.int64, device=self._device)
        self._outputs = torch.zeros(2, slots, dtype=torch.float32, device=self._device)
        self._graphs: dict[int, Replay] = {}
        self._pending: tuple[Sequence[Generation], Tensor, Any] | None = None
        self._sending: tuple[Any, Tensor] | None = None

    def prefill(self, groups: Sequence[Sequence[Generation]]) -> None:
        """Read each group's prompt once, and sample the first token of each of its rows."""
        packed, upload = PackedSequence(), self._upload
        rows = [row for group in groups for row in group]
        prompts = [group[0].request.prompt for group in groups]
        shared = packed.add(shared_prefix(prompts, sum(map(len, prompts))))
        indices = [packed.add(prompt, shared) for prompt in prompts]
        group_of_row = [number for number, group in enumerate(groups) for _ in group]
        attend = self._cache.prefill_attention(packed, [indices[group] for group in group_of_row], len(self.rows))
        wanted = upload([own[-1] for own in indices]) if self._topology.pipeline.last else None
        x = self._forward(upload(packed.tokens), upload(packed.positions), attend, wanted)
        if self._topology.pipeline.last:
            seeds, positions = upload([[row.request.seed for row in rows], [row.cached for row in rows]])
            self._sample(self._logits(x)[upload(group_of_row)], seeds, positions)
        self.rows += rows
        self._broadcast(rows, self._outputs[None, :, : len(rows)])

    def decode(self) -> None:
        """Sample the next token of every row, or with no pipeline a burst of the next few."""
        rows, count, steps = list(self.rows), len(self.rows), 1
        if self._topology.pipeline.size == 1:
            room = self._sampling.max_new_tokens - max(len(row.tokens) for row in rows)
            steps = min(self._stage.kernels.decode_burst, room)
        # A graph has one shape, so there are a few sizes, and idle slots compute nothing of use.
        size = min(max(16, 1 << (count - 1).bit_length()), self.slots) if self._record else count
        owners = {row.prompt_id: slot for slot, row in reversed(list(enumerate(rows)))}
        inputs = [(x.tokens[-1], x.cached, x.request.seed, owners[x.prompt_id], len(x.request.prompt)) for x in rows]
        self._inputs[:, :size] = self._upload(inputs + [(0,) * 5] * (size - count)).T
        outputs = []
        for _ in range(steps):
            if not self._record:
                self._step(size, max(row.cached for row in rows) + steps)
            elif size in self._graphs:
                self._graphs[size]()
            else:
                self._graphs[size] = self._record(lambda: self._step(size, self._cache.length))
            outputs.append(self._outputs[:, :count].clone())
        self._broadcast(rows, torch.stack(outputs))

    def collect(self) -> list[Generation]:
        """Wait for the tokens last sampled. Gives the rows that they finish, and closes up their slots."""
        if self._pending is None:
            return []
        (rows, outputs, broadcast), self._pending = self._pending, None
        if broadcast:
            broadcast.wait()
        if self._sending:
            self._sending[0].wait()
            self._sending = None
        for row, (tokens, logprobs) in zip(rows, outputs.permute(2, 1, 0).tolist(), strict=True):
            row.extend(tokens, logprobs, self._sampling)
        for slot in reversed(range(len(self.rows))):
            if self.rows[slot].finish:
                last = self.rows.pop()
                if slot < len(self.rows):
                    self.rows[slot] = last
                    self._cache.move(len(self.rows), slot, last.cached)
        return [row for row in rows if row.finish]

    def _step(self, size: int, longest: int) -> None:
        """Reads and writes fixed memory, and never waits for the device."""
        tokens, positions, seeds, owners, prompt_lengths = self._inputs[:, :size]
        x = self._forward(tokens, positions, self._cache.decode_attention(positions, owners, prompt_lengths, longest))
        if self._topology.pipeline.last:
            tokens.copy_(self._sample(self._logits(x), seeds, positions))
            positions += 1

    def _sample(self, logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        tokens, logprobs = draw(logits, seeds, positions, self._sampling)
        self._outputs[0, : len(tokens)] = tokens  # exact in fp32 up to 16 million ids
        self._outputs[1, : len(tokens)] = logprobs
        return tokens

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
        return self._sampling.steer(states) if self._sampling.steer else states.logits(states.hidden)

    def _broadcast(self, rows: Sequence[Generation], outputs: Tensor) -> None:
        """Start sending `outputs`, [steps, 2, rows], from the last stage to the others."""
        stages, broadcast = self._topology.stages, None
        if stages.size > 1:
            outputs = outputs.cpu().contiguous() if stages.last else torch.empty(outputs.shape, device="cpu")
            broadcast = dist.broadcast(outputs, stages.peer(-1), stages.group, async_op=True)
        self._pending = rows, outputs, broadcast
