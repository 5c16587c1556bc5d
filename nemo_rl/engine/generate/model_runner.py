"""Queues the forward passes of decoding on this rank's stage, as CUDA graphs where the device has them.

A graph reads and writes fixed buffers, which last as long as the runner does, so it is recorded once in a run. A row's
newest token stays on the device, so the next pass can be queued before the host has seen it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.engine.generate.block_pool import blocks_for
from nemo_rl.engine.generate.generation import Generation
from nemo_rl.engine.generate.lockstep import NextPasses
from nemo_rl.engine.generate.route_log import RouteLog, as_columns
from nemo_rl.engine.generate.sampling import draw
from nemo_rl.engine.kernels.attention import DecodeStep
from nemo_rl.engine.kernels.interface import Replay
from nemo_rl.engine.model.forward_context import Mixing, Routing
from nemo_rl.engine.model.packed import PackedSequence, group_by_prompt, shared_prefix
from nemo_rl.engine.model.recurrence import PackedRecurrence
from nemo_rl.engine.model.stage import Stage
from nemo_rl.models import budgets
from nemo_rl.models.budgets import BLOCK_TOKENS
from nemo_rl.types.sampler import Sampling

type Pending = Callable[[], Tensor]
"""Waits for some passes, and gives their tokens and log-probs on the host, as [passes, 2, rows]."""


class ModelRunner:
    """Every stage of a pipeline is given the same rows. The last samples their tokens, and broadcasts those."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._kernels, self._pipeline = stage, stage.kernels, stage.topology.pipeline
        a, rows = stage.architecture, budgets.MAX_DECODE_ROWS
        widths = (a.hidden, a.experts.width // stage.topology.tensor.size) if a.experts else ()
        recordable = not widths or stage.kernels.can_record_experts(stage.dtype, *widths)
        self._record = stage.kernels.graph_recorder() if recordable else None
        self.slots = rows * self._pipeline.size  # counted from 1, as the idle rows of a pass have slot 0
        self._newest = self._zeros(torch.int64, self.slots + 1)
        self._block_table = self._zeros(torch.int32, self.slots + 1, 0)
        self._addresses = self._zeros(torch.int64, 2 * len(stage.span))
        self._inputs = self._zeros(torch.int64, 5, rows)  # as `_inputs` gives them
        self._outputs = self._zeros(torch.float32, 2, rows)  # its token, exact up to 16 million ids, and log-prob
        self._hidden = self._zeros(stage.dtype, rows * (self._pipeline.size > 1), a.hidden)
        self._routes = self._zeros(torch.int16, rows, len(stage.expert_layers), a.experts.per_token if a.experts else 0)
        self._graphs: dict[tuple[Sampling, int, int], Replay] = {}  # by the rows and the chunk too
        self._cache: Sequence[Tensor] = ()
        self._log: RouteLog | None = None

    def _zeros(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._stage.topology.device)

    @contextmanager
    def serving(
        self, cache: Sequence[Tensor], longest: int, sampling: Sampling, log: RouteLog | None
    ) -> Iterator[None]:
        """For one round of decoding, in which no row has more than `longest` tokens."""
        if (blocks := blocks_for(longest)) > self._block_table.shape[1]:
            self._block_table = self._zeros(torch.int32, self.slots + 1, 1 << (blocks - 1).bit_length())
            self._graphs.clear()
        self._stage.prepare_decoding()
        self._addresses.copy_(self._kernels.upload([tensor.data_ptr() for tensor in cache]))
        # These are all that a graph depends on.
        self._sampling = Sampling(0, sampling.temperature, sampling.top_k, sampling.top_p, steer=sampling.steer)
        self._cache, self._log = cache, log
        try:
            yield
        finally:
            self._cache, self._log = (), None
            # A graph holds the strength of steering as a constant, and that changes during a run.
            self._graphs = {key: replay for key, replay in self._graphs.items() if not key[0].steer}

    def add_blocks(self, entries: Sequence[tuple[int, int, int]]) -> None:
        """Each entry is a slot, a place in its line of the block table, and a block."""
        if entries:
            slots, places, blocks = self._kernels.upload(np.array(entries).T)
            self._block_table[slots, places] = blocks.int()

    def keep_routes(self, row: Generation) -> None:
        if self._log:
            self._log.keep(row)

    def prefill(self, rows: Sequence[Generation]) -> Pending:
        """Read each prompt once, and any tokens after it, and sample a token for each row.

        A row's cached tokens are in shared blocks, which it must not write.
        """
        packed, prompts = PackedSequence(), [row.request.prompt for row in rows]
        groups, indices = group_by_prompt(prompts), dict[int, np.ndarray]()
        distinct = [prompts[group[0]] for group in groups]
        shared = packed.add(shared_prefix(distinct, sum(map(len, distinct))))
        for group, prompt in zip(groups, distinct, strict=True):
            prefix = packed.add(prompt, shared)
            indices |= {number: packed.add(rows[number].sequence, prefix) for number in group}
        return self._read(rows, packed, [indices[number] for number in range(len(rows))], None)

    def resume(self, rows: Sequence[Generation]) -> Pending:
        """Read only the tokens after each row's cached ones, and sample a token for each row."""
        packed, indices = PackedSequence(), []
        first = sum(row.length - row.cached for row in rows)  # the cached keys are put after the new ones
        for row in rows:
            indices.append(packed.add(row.sequence, np.arange(first, first + row.cached)))
            first += row.cached
        past = np.concatenate([row.places[: row.cached] for row in rows])
        return self._read(rows, packed, indices, self._kernels.upload(past))

    def _read(
        self, rows: Sequence[Generation], packed: PackedSequence, indices: list[np.ndarray], past: Tensor | None
    ) -> Pending:
        """`indices` has the place in `packed` of each row's tokens, and `past` the cached ones that it attends to."""
        upload, attend = self._kernels.upload, self._stage.attention_over(packed)
        sources = upload(np.concatenate([own[row.cached :] for own, row in zip(indices, rows, strict=True)]))
        targets = upload(np.concatenate([row.places[row.cached : row.length] for row in rows]))

        ends, end_of_row = np.unique([own[-1] for own in indices], return_inverse=True)
        stage, (slots, positions, seeds, *_) = self._stage, upload(_inputs(rows, len(rows)))
        shape = stage.architecture.delta_net
        recurrence = shape and PackedRecurrence(packed.segments, shape, self._kernels, [own[-1] for own in indices])

        def store_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
            seen = []
            for cache, new in zip(self._cache[2 * layer : 2 * layer + 2], (key, value), strict=True):
                cache.index_copy_(0, targets, new[sources])
                seen.append(new if past is None else torch.cat([new, cache.index_select(0, past)]))
            return attend(layer, query, seen[0], seen[1], sinks)

        def recur_and_store(layer: int, x: Tensor, conv: Tensor, gates: Tensor) -> Tensor:
            assert recurrence
            histories, states = self._cache[2 * layer : 2 * layer + 2]
            output, final = recurrence(x, conv, gates, None if past is None else (histories[slots], states[slots]))
            assert final
            histories[slots], states[slots] = final
            return output

        tokens, mixing = (upload(packed.tokens), upload(packed.positions)), Mixing(store_and_attend, recur_and_store)
        for chunk in range(len(stage.chunks)):
            x, routing, wanted = None, Routing(), upload(ends) if stage.ends(chunk) else None
            if not stage.begins(chunk):
                x = self._received(self._hidden.new_empty(packed.length, self._hidden.shape[1]))
            x = stage.decode(chunk, x, *tokens, mixing, routing, wanted)
            self._pass_on(chunk, x)
            if self._log and routing.taken:
                layers, routes = as_columns(routing.taken)
                self._log.routes[targets, layers] = routes[sources]
        assert x is not None
        if self._pipeline.last:
            self._sample(self._logits(x)[upload(end_of_row)], slots, positions, seeds)
        return self._pending(self._outputs[None, :, : len(rows)].clone(), x, slots)

    def decode(self, rows: Sequence[Generation], work: NextPasses) -> Pending:
        """Sample the next tokens of the rows, one in each pass. A pipeline takes one pass at a time."""
        count, recorded = len(rows), bool(self._record) and not work.prefills
        size = _graph_size(work.rows) if recorded else max(1, count if work.prefills else work.rows)
        inputs = self._kernels.upload(_inputs(rows, size))
        self._inputs[:, :size] = inputs
        outputs, longest = [], max((row.length for row in rows), default=1) + work.passes - 1
        for number in range(work.passes):
            for chunk in range(len(self._stage.chunks)):
                if not self._stage.begins(chunk):
                    self._received(self._hidden[:size])
                if recorded:
                    self._replay(size, chunk)
                else:
                    self._step(size, chunk, longest, even=not work.prefills)
                self._pass_on(chunk, self._hidden[:size])
            if self._log:
                slots, positions = inputs[0, :count], inputs[1, :count] + number
                places = self._block_table[slots, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
                self._log.routes[places] = self._routes[:count]
            outputs.append(self._outputs[:, :count].clone())
        sent = self._hidden[:size] if self._pipeline.last else self._hidden[:size].clone()
        return self._pending(torch.stack(outputs), sent, inputs[0, :count])

    def _replay(self, size: int, chunk: int) -> None:
        assert self._record
        if replay := self._graphs.get(key := (self._sampling, size, chunk)):
            replay()
        else:
            self._graphs[key] = self._record(lambda: self._step(size, chunk, longest=0, even=True))

    def _step(self, size: int, chunk: int, longest: int, even: bool) -> None:
        """Reads and writes fixed memory, and never waits for the device. A back end with graphs needs no `longest`."""
        stage, shape = self._stage, self._stage.architecture.delta_net
        slots, positions, seeds, members, shared = self._inputs[:, :size]
        cache = self._cache, self._addresses, self._block_table
        step = DecodeStep(*cache, slots, positions, members, shared, longest, stage.windows)
        delta_net = self._kernels.decode_delta_net(step, shape.key_size) if shape else None
        mixing = Mixing(self._kernels.decode_attention(step), delta_net)
        x = None if stage.begins(chunk) else self._hidden[:size]
        x = stage.decode(chunk, x, self._newest[slots], positions, mixing, routing := Routing(even=even), None)
        if routing.taken:
            layers, routes = as_columns(routing.taken)
            self._routes[:size, layers] = routes
        if stage.ends(chunk):
            self._sample(self._logits(x), slots, positions, seeds)
            positions += 1
        else:
            self._hidden[:size] = x

    def _pass_on(self, chunk: int, hidden: Tensor) -> None:
        """A pass goes round an interleaved pipeline once for each chunk. `_pending` ends the last round."""
        if chunk < len(self._stage.chunks) - 1:
            dist.send(hidden, self._pipeline.peer(self._pipeline.rank + 1), self._pipeline.group)

    def _logits(self, x: Tensor) -> Tensor:
        states = self._stage.final_states(self._stage.decoder.final_layernorm(x))
        return self._sampling.steer(states) if self._sampling.steer else states.logits(states.hidden)

    def _sample(self, logits: Tensor, slots: Tensor, positions: Tensor, seeds: Tensor) -> None:
        tokens, logprobs = draw(logits, seeds, positions, self._sampling)
        self._newest.index_copy_(0, slots, tokens)
        self._outputs[0, : len(tokens)] = tokens
        self._outputs[1, : len(tokens)] = logprobs

    def _received(self, buffer: Tensor) -> Tensor:
        dist.recv(buffer, self._pipeline.peer(self._pipeline.rank - 1), self._pipeline.group)
        return buffer

    def _pending(self, outputs: Tensor, hidden: Tensor, slots: Tensor) -> Pending:
        """In a pipeline, starts to send `hidden` to the next stage, or on the last `outputs` to all the others."""
        pipeline, stages = self._pipeline, self._stage.topology.stages
        if pipeline.size == 1:
            return self._kernels.download(outputs)
        sending = None if pipeline.last else dist.isend(hidden, pipeline.peer(pipeline.rank + 1), pipeline.group)
        on_host = outputs.cpu() if pipeline.last else torch.empty(outputs.shape, device="cpu")
        broadcast = dist.broadcast(on_host, stages.peer(-1), stages.group, async_op=True) if len(slots) else None

        def wait(_in_use: Tensor = hidden) -> Tensor:
            for transfer in filter(None, (broadcast, sending)):
                transfer.wait()
            self._newest.index_copy_(0, slots, self._kernels.upload(on_host[-1, 0].numpy()))
            return on_host

        return wait


def _inputs(rows: Sequence[Generation], size: int) -> np.ndarray:
    """[5, size]: each row's slot, position and seed, and `DecodeStep.members` and `shared`. Idle rows have zeros."""
    groups = [list(group) for _, group in groupby(rows, lambda row: row.request.prompt.tobytes())]
    inputs = [
        (row.slot, row.length - 1, row.request.seed, member, len(row.request.prompt) * (len(group) > 1))
        for group in groups
        for member, row in enumerate(group)
    ]
    return np.array(inputs + [(0,) * 5] * (size - len(rows))).T


def _graph_size(rows: int) -> int:
    """A graph has one shape, so there are four sizes for each doubling, and idle rows fill a pass up to the next."""
    step = max(8, 1 << max(0, (rows - 1).bit_length() - 3))
    return -(-rows // step) * step
