"""Opens a `Sampler` on a stage: it sizes the KV cache, allocates it, and gives it to a scheduler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from nemo_rl.engine.generate import kv_cache
from nemo_rl.engine.generate.block_pool import blocks_for
from nemo_rl.engine.generate.model_runner import ModelRunner
from nemo_rl.engine.generate.scheduler import Scheduler
from nemo_rl.engine.model.stage import Stage
from nemo_rl.errors import UserError
from nemo_rl.models import budgets
from nemo_rl.models.budgets import BLOCK_TOKENS
from nemo_rl.types.sampler import CacheDemand, Sampler, Sampling


class Decoder:
    def __init__(self, stage: Stage, prefill_tokens: int, lent: Sequence[Tensor] = ()) -> None:
        """`lent` is memory that the KV cache may overwrite."""
        self._stage, self._topology, self._prefill_tokens, self._lent = stage, stage.topology, prefill_tokens, lent

    @cached_property
    def _runner(self) -> ModelRunner:
        return ModelRunner(self._stage)

    @contextmanager
    def open(self, sampling: Sampling, demand: CacheDemand) -> Iterator[Sampler]:
        """Every rank calls it."""
        # With one block to spare for each row, a cache that can hold all rows to their end admits them all at once.
        blocks = min(blocks_for(self._cache_tokens(sampling, demand)), demand.rows * (blocks_for(demand.limit) + 1))
        longest = min(demand.limit, blocks * BLOCK_TOKENS)
        with (
            torch.no_grad(),
            self._runner.serving(kv_cache.allocate(self._stage, blocks, self._lent), longest, sampling),
        ):
            yield Scheduler(self._runner, self._stage, blocks, self._prefill_tokens, sampling)

    def _cache_tokens(self, sampling: Sampling, demand: CacheDemand) -> int:
        """The tokens that the KV cache may hold, the same on all ranks."""
        stage, length = self._stage, demand.longest
        if length > stage.architecture.context:
            raise UserError(
                f"a prompt of {length - sampling.max_new_tokens} tokens and "
                f"generation.max_new_tokens={sampling.max_new_tokens} "
                f"do not fit in the model's {stage.architecture.context} positions"
            )
        if not sampling.max_cache_tokens:
            prefill = max(self._prefill_tokens, length)
            working = budgets.decoding_bytes(
                stage.architecture, demand.rows, prefill, stage.dtype.itemsize, self._topology.tensor.size
            )
            tokens = kv_cache.tokens_that_fit(stage, self._lent, stage.kernels.kv_cache_bytes(working))
            return max(length, min(self._topology.world.gather(tokens - 2 * BLOCK_TOKENS)))
        if sampling.max_cache_tokens < length:
            raise UserError(
                f"generation.max_cache_tokens={sampling.max_cache_tokens} cannot hold one prompt and its "
                f"completion. Raise it to {length} or more."
            )
        return sampling.max_cache_tokens
