"""The engine's side of the `Sampler` contract: it decodes any number of requests in a KV cache of bounded size."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from nemo_rl.engine.generate import kv_cache
from nemo_rl.engine.generate.block_pool import blocks_for
from nemo_rl.engine.generate.model_runner import ModelRunner
from nemo_rl.engine.generate.scheduler import Scheduler
from nemo_rl.engine.model.packed import group_by_prompt
from nemo_rl.engine.model.stage import Stage
from nemo_rl.errors import UserError
from nemo_rl.models import budgets
from nemo_rl.models.budgets import BLOCK_TOKENS
from nemo_rl.types.sampler import Completion, Request, Sampling


class MegatronSampler:
    def __init__(self, stage: Stage, prefill_tokens: int, lent: Sequence[Tensor] = ()) -> None:
        """`lent` is memory that the KV cache may overwrite."""
        self._stage, self._topology, self._prefill_tokens, self._lent = stage, stage.topology, prefill_tokens, lent
        self.passes = 0  # that the last round of decoding took

    @cached_property
    def _runner(self) -> ModelRunner:
        return ModelRunner(self._stage)

    def cache_tokens(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """The tokens that the KV cache may hold, the same on all ranks. Every rank calls it with all requests."""
        stage, prompt = self._stage, max(len(request.prompt) for request in requests)
        if (length := prompt + sampling.max_new_tokens) > stage.architecture.context:
            raise UserError(
                f"a prompt of {prompt} tokens and generation.max_new_tokens={sampling.max_new_tokens} "
                f"do not fit in the model's {stage.architecture.context} positions"
            )
        if not sampling.max_cache_tokens:
            rows, prefill = -(-len(requests) // self._topology.data.size), max(self._prefill_tokens, length)
            working = budgets.decoding_bytes(
                stage.architecture, rows, prefill, stage.dtype.itemsize, self._topology.tensor.size
            )
            tokens = kv_cache.tokens_that_fit(stage, self._lent, stage.kernels.kv_cache_bytes(working))
            return max(length, min(self._topology.world.gather(tokens - 2 * BLOCK_TOKENS)))
        if sampling.max_cache_tokens < length:
            raise UserError(
                f"generation.max_cache_tokens={sampling.max_cache_tokens} cannot hold one prompt and its "
                f"completion. Raise it to {length} or more."
            )
        return sampling.max_cache_tokens

    def own_requests(self, requests: Sequence[Request]) -> list[Request]:
        """Those of this replica, longest prompt first. A group is split only if a replica would have no work."""
        replicas, groups = self._topology.data, group_by_prompt([request.prompt for request in requests])
        most = -(-len(requests) // replicas.size)
        parts = [group[start : start + most] for group in groups for start in range(0, len(group), most)]
        parts.sort(key=lambda part: -len(requests[part[0]].prompt))
        return [requests[number] for part in parts[replicas.rank :: replicas.size] for number in part]

    @torch.no_grad()
    def run(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[Request, Completion]]:
        """`sampling.max_cache_tokens` must be set."""
        assert sampling.max_cache_tokens
        self.passes, lengths = 0, [len(request.prompt) + sampling.max_new_tokens for request in requests]
        if not requests:
            return
        # With one block to spare for each row, a cache that can hold all rows to their end admits them all at once.
        blocks = min(blocks_for(sampling.max_cache_tokens), sum(blocks_for(length) + 1 for length in lengths))
        with self._runner.serving(kv_cache.allocate(self._stage, blocks, self._lent), max(lengths), sampling):
            scheduler = Scheduler(self._runner, self._stage, blocks, self._prefill_tokens, sampling)
            for row in scheduler.run(requests):
                yield row.request, row.completion()
        self.passes = scheduler.passes
