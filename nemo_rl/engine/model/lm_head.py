"""The embedding and the LM head: matrices with a row for each token, split by rows over tensor-parallel ranks.

Shapes: N states; V tokens. The last rows of a rank's shard may be padding. Logits are made for a chunk of the states
and a tile of the shard at a time, and are kept for the backward pass only up to a budget.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.interface import clamped_columns
from nemo_rl.engine.parallel.collectives import Group
from nemo_rl.models import budgets
from nemo_rl.models.weight import vocabulary_shard_size

_PADDING_LOGIT = -1e30  # finite, so that it gives 0 when it is multiplied by a probability of 0


@dataclass(frozen=True)
class Vocabulary:
    size: int
    ranks: Group

    @property
    def shard_size(self) -> int:
        return vocabulary_shard_size(self.size, self.ranks.size)

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[N, V] on every rank, for decoding."""
        local = kernels.on(x.device).linear_fp32(x, weight)
        if bias is not None:
            local += bias
        if self.ranks.size > 1:
            local = tensor_parallel.gather_from_tensor_model_parallel_region(local, group=self.ranks.group)
        return local[:, : self.size]

    def embed(self, tokens: Tensor, weight: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return _Lookup.apply(weight, tokens)
        rows, owned = clamped_columns(tokens - self.ranks.rank * self.shard_size, self.shard_size)
        local = _Lookup.apply(weight, rows[:, 0]) * owned
        return tensor_parallel.reduce_from_tensor_model_parallel_region(local, group=self.ranks.group)

    def pick(self, x: Tensor, weight: Tensor, bias: Tensor, tokens: Tensor) -> Tensor:
        """The logit of one token for each state, as a dot product with that token's row."""
        local = tokens - self.ranks.rank * self.shard_size
        rows = local.clamp(0, self.shard_size - 1)
        picked = torch.where(rows == local, (x * weight[rows]).sum(1) + bias[rows], 0)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(picked, group=self.ranks.group)

    def logprobs(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        temperature: float = 1.0,
        entropy: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each state's logit and log-prob of its token, and its entropy (zero unless asked for)."""
        x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.ranks.group)
        keep = kernels.on(x.device).kept_logit_bytes if torch.is_grad_enabled() else 0
        logit, normalizer, entropies = _LogSoftmax.apply(x, weight, bias, tokens, self, temperature, entropy, keep)
        return logit, logit - normalizer, entropies

    def chunks(self, x: Tensor, copies: int = 1) -> list[slice]:
        """The states whose logits are made together, where `copies` of that size are needed."""
        size = budgets.CHUNK_BYTES // (4 * copies * self.shard_size)
        if tile := kernels.on(x.device).logit_tile:
            size = min(size, tile[0] * max(1, tile[1] // self.shard_size))
        return _slices(len(x), size)

    def tiles(self, x: Tensor) -> list[slice]:
        size = tile[1] if (tile := kernels.on(x.device).logit_tile) else self.shard_size
        return [slice(start, start + size) for start in range(0, self.shard_size, size)]

    def tile_logits(self, x: Tensor, weight: Tensor, tile: slice) -> Tensor:
        logits = kernels.on(x.device).linear_fp32(x, weight[tile])
        if (real := self.size - self.ranks.rank * self.shard_size - tile.start) < logits.shape[1]:
            logits[:, max(0, real) :] = _PADDING_LOGIT
        return logits

    def backward(self, grad: Tensor, x: Tensor, weight: Any, tile: slice) -> Tensor:
        """A tile's part of the gradient of `x`. The weight's goes straight into Megatron's `main_grad`."""
        if weight.requires_grad:
            kernels.on(x.device).add_matmul(weight.main_grad[tile], grad.T, x)
        return kernels.on(x.device).linear(grad, weight[tile].T)


class _Lookup(torch.autograd.Function):
    """Adds to the rows of `main_grad` that were read. An embedding's own gradient is as large as the whole table."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.weight, ctx.rows = weight, rows
        return weight.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        kernels.on(grad.device).add_rows(ctx.weight.main_grad, ctx.rows, grad.float())
        return None, None


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        vocabulary: Vocabulary,
        temperature: float,
        entropy: bool,
        keep: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ranks, shard_size = vocabulary.ranks, vocabulary.shard_size
        local = tokens - ranks.rank * shard_size
        scale = ctx.scale = 1 / temperature
        ctx.kept, chunks, tiles = {}, vocabulary.chunks(x), vocabulary.tiles(x)
        found = x.new_empty(len(tiles), 4, len(x), dtype=torch.float32)
        ops = kernels.on(x.device)
        for chunk in chunks:
            for number, tile in enumerate(tiles):
                logits = vocabulary.tile_logits(x[chunk], weight, tile)
                offsets, columns = None if bias is None else bias[tile], local[chunk] - tile.start
                found[number, :, chunk] = ops.logit_statistics(logits, offsets, scale, columns, entropy)
                if (keep := keep - logits.nbytes) >= 0:
                    ctx.kept[chunk.start, tile.start] = logits
        peaks, masses, moments, picked = ranks.all_gather(found).unbind(1)  # each [all ranks' tiles, N]
        peak = peaks.amax(0)
        weights = (peaks - peak).exp()
        mass = (weights * masses).sum(0)
        centre = (weights * (moments + (peaks - peak) * masses)).sum(0) / mass  # mean logit, less the peak
        normalizer = peak + mass.log()
        ctx.save_for_backward(x, local, normalizer, peak + centre)
        ctx.vocabulary, ctx.weight, ctx.bias = vocabulary, weight, bias
        ctx.set_materialize_grads(False)
        return picked.sum(0), normalizer, mass.log() - centre if entropy else torch.zeros_like(mass)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, local, normalizer, mean = ctx.saved_tensors
        vocabulary, weight, bias = ctx.vocabulary, ctx.weight, ctx.bias
        about = torch.stack([normalizer, mean, *(torch.zeros_like(mean) if x is None else x for x in grads)], 1)
        grad_x, ops = torch.zeros_like(x, dtype=torch.float32), kernels.on(x.device)
        for chunk in vocabulary.chunks(x):
            states = x[chunk]
            for tile in vocabulary.tiles(x):
                logits = ctx.kept.pop((chunk.start, tile.start), None)
                if logits is None:
                    logits = vocabulary.tile_logits(states, weight, tile)
                offsets, tokens = None if bias is None else bias[tile], local[chunk] - tile.start
                grad = ops.logit_gradient(
                    logits, offsets, ctx.scale, tokens, about[chunk], grads[2] is not None, x.dtype
                )
                grad_x[chunk].add_(vocabulary.backward(grad, states, weight, tile))
                if bias is not None and bias.requires_grad:
                    bias.main_grad[tile] += grad.sum(0, dtype=torch.float32)
        return grad_x.to(x.dtype), *[None] * 7


def _slices(length: int, size: int) -> list[slice]:
    size = -(-length // -(-length // max(1, size)))  # as few as `size` allows, but even
    return [slice(start, start + size) for start in range(0, length, size)]
