"""The engine's side of the `Sampler` contract: it decodes any number of requests in a KV cache of bounded size."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch

from nemo_rl.engine.generate.decode_batch import DecodeBatch, Generation
from nemo_rl.engine.generate.kv_cache import token_bytes
from nemo_rl.engine.model.packed import group_by_prompt
from nemo_rl.engine.model.stage import Stage
from nemo_rl.errors import UserError
from nemo_rl.models import budgets
from nemo_rl.types.ranks import Item
from nemo_rl.types.sampler import Completion, Request, Sampling

_Group = list[Generation]  # with one prompt


class Scheduler:
    def __init__(self, stage: Stage, max_tokens: int) -> None:
        self._stage, self._topology, self._max_tokens = stage, stage.topology, max_tokens
        alone = self._topology.tensor.size == self._topology.pipeline.size == 1
        self._record = stage.kernels.graph_recorder() if alone else None

    def cache_tokens(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """The tokens that the KV cache may hold, the same on all ranks. Every rank calls it with all requests."""
        prompt, context = max(len(request.prompt) for request in requests), self._stage.architecture.context
        if (length := prompt + sampling.max_new_tokens) > context:
            raise UserError(
                f"a prompt of {prompt} tokens and generation.max_new_tokens={sampling.max_new_tokens} "
                f"do not fit in the model's {context} positions"
            )
        if not sampling.max_cache_tokens:
            room = self._stage.kernels.kv_cache_bytes() // token_bytes(self._stage)
            return max(length, min(self._topology.world.gather(room)))
        if sampling.max_cache_tokens < length:
            raise UserError(
                f"generation.max_cache_tokens={sampling.max_cache_tokens} cannot hold one prompt and its "
                f"completion. Raise it to {length} or more."
            )
        return sampling.max_cache_tokens

    def own_requests(self, requests: Sequence[Request]) -> list[Request]:
        """Those of this replica."""
        replicas, groups = self._topology.data, self._groups(requests, self._topology.data.size)
        return [row.request for group in groups[replicas.rank :: replicas.size] for row in group]

    def _groups(self, requests: Sequence[Request], replicas: int) -> list[_Group]:
        """Longest prompt first. A group is split only where that gives work to a decode batch that would have none."""
        most = -(-len(requests) // (replicas * self._topology.pipeline.size))
        groups = [
            [Generation(requests[index], alike[0]) for index in part]
            for alike in group_by_prompt([request.prompt for request in requests])
            for part in _split(alike, most)
        ]
        return sorted(groups, key=lambda group: -len(group[0].request.prompt))

    @torch.no_grad()
    def run(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[Request, Completion]]:
        """`sampling.max_cache_tokens` must be set."""
        capacity = sampling.max_cache_tokens
        assert capacity
        for bucket in _length_buckets(self._groups(requests, 1), capacity, sampling.max_new_tokens):
            for row in self._decode(bucket, capacity, sampling):
                yield row.request, row.completion()

    def _decode(self, groups: list[_Group], capacity: int, sampling: Sampling) -> Iterator[Generation]:
        length, rows = len(groups[0][0].request.prompt) + sampling.max_new_tokens, sum(map(len, groups))
        count = min(self._topology.pipeline.size, len(groups), capacity // length)
        slots = min(rows, rows // count + max(map(len, groups)) - 1, capacity // length // count, budgets.MAX_SLOTS)
        batches = [DecodeBatch(self._stage, slots, length, sampling, self._record) for _ in range(count)]
        waiting = deque(part for group in groups for part in _split(group, slots))
        while waiting or any(batch.rows for batch in batches):
            for batch in batches:
                finished = batch.collect()
                if admitted := self._admit(waiting, batch):
                    batch.prefill(admitted)
                elif batch.rows:
                    batch.decode()
                yield from finished

    def _admit(self, waiting: deque[_Group], batch: DecodeBatch) -> list[_Group]:
        """The next groups that fit, once enough slots are free to be worth a prefill."""
        free = batch.slots - len(batch.rows)
        if free < min(batch.slots // 8, len(waiting)):
            return []
        taken: list[_Group] = []
        tokens = 0
        while waiting and len(waiting[0]) <= free:
            tokens += len(waiting[0][0].request.prompt)
            if taken and tokens > self._max_tokens:
                break
            free -= len(waiting[0])
            taken.append(waiting.popleft())
        return taken


def _length_buckets(groups: list[_Group], capacity: int, max_new_tokens: int) -> list[list[_Group]]:
    """Slots are as long as the longest row. Where they are scarce, rows under half that length are decoded apart."""
    buckets: list[list[_Group]] = []
    slot, scarce, left = 0, False, sum(map(len, groups))
    for group in groups:  # longest first
        length = len(group[0].request.prompt) + max_new_tokens
        if not buckets or (scarce and 2 * length < slot):
            buckets.append([])
            slot, scarce = length, left * length > capacity
        buckets[-1].append(group)
        left -= len(group)
    return buckets


def _split(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
