"""Opens a `Sampler` on a stage: it sizes the KV cache, allocates it, and gives it to a scheduler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nemo_rl.engine.generate import kv_cache
from nemo_rl.engine.generate.block_pool import blocks_for
from nemo_rl.engine.generate.model_runner import ModelRunner
from nemo_rl.engine.generate.route_log import RouteLog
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
        self.routes: dict[int, np.ndarray] = {}  # of the rollouts that this replica has decoded for the step

    @cached_property
    def _runner(self) -> ModelRunner:
        return ModelRunner(self._stage)

    @contextmanager
    def open(self, sampling: Sampling, demand: CacheDemand) -> Iterator[Sampler]:
        """Every rank calls it."""
        stage, (tokens, slots) = self._stage, self._capacity(sampling, demand)
        # With one block to spare for each row, a cache that can hold all rows to their end admits them all at once.
        blocks = min(blocks_for(tokens), demand.rows * (blocks_for(demand.limit) + 1))
        slots = min(slots, self._runner.slots) if stage.architecture.delta_net else self._runner.slots
        replays = sampling.is_trained and stage.spec.model.replay_routes and stage.expert_layers
        log, cache = RouteLog(stage, blocks) if replays else None, kv_cache.allocate(stage, blocks, slots, self._lent)
        with torch.no_grad(), self._runner.serving(cache, min(demand.limit, blocks * BLOCK_TOKENS), sampling, log):
            yield Scheduler(self._runner, stage, blocks, slots, self._prefill_tokens, sampling)
        self.routes |= log.kept() if log else {}

    def _capacity(self, sampling: Sampling, demand: CacheDemand) -> tuple[int, int]:
        """The tokens that the KV cache may hold, and the rows that may have a state. They are the same on all ranks."""
        stage, length = self._stage, demand.longest
        if length > stage.architecture.context:
            raise UserError(
                f"a prompt of {length - sampling.max_new_tokens} tokens and "
                f"generation.max_new_tokens={sampling.max_new_tokens} "
                f"do not fit in the model's {stage.architecture.context} positions"
            )
        if (sampling.max_cache_tokens or length) < length:
            raise UserError(
                f"generation.max_cache_tokens={sampling.max_cache_tokens} cannot hold one prompt and its "
                f"completion. Raise it to {length} or more."
            )
        prefill, tensor = max(self._prefill_tokens, length), self._topology.tensor.size
        working = budgets.decoding_bytes(stage.architecture, demand.rows, prefill, stage.dtype.itemsize, tensor)
        own = kv_cache.capacity(stage, self._lent, stage.kernels.kv_cache_bytes(working), demand.rows, length)
        tokens, slots = map(min, zip(*self._topology.world.gather(own), strict=True))
        return sampling.max_cache_tokens or max(length, tokens - 2 * BLOCK_TOKENS), slots
