"""Products with a matrix that has a row for each token, and is split by rows over tensor-parallel ranks.

Shapes: N states; V tokens; S, this rank's rows, of which the last may be padding. Logits are made for a chunk of the
states and a tile of the rows at a time. A GPU has one tile; on a CPU a tile's logits stay in the cache.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl import budgets
from nemo_rl.mcore.kernels import add_product, affine, exp, precise_affine, takes_triton
from nemo_rl.mcore.topology import Axis
from nemo_rl.models.weight import vocabulary_share

_CPU_TILE = 1024  # rows of the matrix
_CPU_CHUNK = 512  # states
_NEVER = -1e30  # the logit of padding; finite, so that its product with a probability of 0 is 0


@dataclass(frozen=True)
class Vocabulary:
    size: int
    ranks: Axis

    @property
    def share(self) -> int:
        return vocabulary_share(self.size, self.ranks.size)

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[N, V] on every rank, for decoding."""
        local = precise_affine(x, weight)
        if bias is not None:
            local += bias
        if self.ranks.size > 1:
            local = tensor_parallel.gather_from_tensor_model_parallel_region(local, group=self.ranks.group)
        return local[:, : self.size]

    def embed(self, tokens: Tensor, weight: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return _Lookup.apply(weight, tokens)
        rows, owned = _owned(tokens - self.ranks.rank * self.share, self.share)
        local = _Lookup.apply(weight, rows[:, 0]) * owned
        return tensor_parallel.reduce_from_tensor_model_parallel_region(local, group=self.ranks.group)

    def pick(self, x: Tensor, weight: Tensor, bias: Tensor, tokens: Tensor) -> Tensor:
        """The logit of one token for each state, as a dot product with that token's row."""
        local = tokens - self.ranks.rank * self.share
        rows = local.clamp(0, self.share - 1)
        picked = torch.where(rows == local, (x * weight[rows]).sum(1) + bias[rows], 0)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(picked, group=self.ranks.group)

    def reduce(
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
        keep = budgets.KEPT_BYTES[x.device.type] if torch.is_grad_enabled() else 0
        logit, normalizer, spread = _Reduce.apply(x, weight, bias, tokens, self, temperature, entropy, keep)
        return logit, logit - normalizer, spread

    def chunks(self, x: Tensor, copies: int = 1) -> list[slice]:
        """The states whose logits are made together, where `copies` of that size are needed."""
        size = budgets.CHUNK_BYTES // (4 * copies * self.share)
        if x.is_cpu:
            size = min(size, _CPU_CHUNK * max(1, _CPU_TILE // self.share))
        return _slices(len(x), size)

    def tiles(self, x: Tensor) -> list[slice]:
        size = _CPU_TILE if x.is_cpu else self.share
        return [slice(start, start + size) for start in range(0, self.share, size)]

    def tile_logits(self, x: Tensor, weight: Tensor, tile: slice) -> Tensor:
        logits = precise_affine(x, weight[tile])
        if (real := self.size - self.ranks.rank * self.share - tile.start) < logits.shape[1]:
            logits[:, max(0, real) :] = _NEVER
        return logits

    def backward(self, grad: Tensor, x: Tensor, weight: Any, tile: slice) -> Tensor:
        """A tile's part of the gradient of `x`. The weight's goes straight into Megatron's `main_grad`."""
        if weight.requires_grad:
            add_product(weight.main_grad[tile], grad.T, x)
        return affine(grad, weight[tile].T)


class _Lookup(torch.autograd.Function):
    """Adds to the rows of `main_grad` that were read. An embedding's own gradient is as large as the whole table."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.weight, ctx.rows = weight, rows
        return weight.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        if grad.is_cpu:  # each device has its own form that adds in a fixed order
            ctx.weight.main_grad.index_add_(0, ctx.rows, grad.float())
        else:
            ctx.weight.main_grad.index_put_((ctx.rows,), grad.float(), accumulate=True)
        return None, None


class _Reduce(torch.autograd.Function):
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
        ranks, share = vocabulary.ranks, vocabulary.share
        local = tokens - ranks.rank * share
        scale = ctx.scale = 1 / temperature
        ctx.kept, chunks, tiles = {}, vocabulary.chunks(x), vocabulary.tiles(x)
        found = x.new_empty(len(tiles), 4, len(x), dtype=torch.float32)
        # One buffer for every tile's temporaries: glibc would not reuse them, as they lie between the tiles kept.
        scratch = found.new_empty(2, 0 if takes_triton(x) else chunks[0].stop * min(tiles[0].stop, share))
        for chunk in chunks:
            for number, tile in enumerate(tiles):
                logits = vocabulary.tile_logits(x[chunk], weight, tile)
                offsets, columns = None if bias is None else bias[tile], local[chunk] - tile.start
                found[number, :, chunk] = _statistics(logits, offsets, scale, columns, entropy, scratch)
                if (keep := keep - logits.nbytes) >= 0:
                    ctx.kept[chunk.start, tile.start] = logits
        peaks, masses, moments, picked = ranks.joined(found).unbind(1)  # each [all ranks' tiles, N]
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
        picked, normal, spread = (torch.zeros_like(mean) if grad is None else grad for grad in grads)
        rows = torch.stack([normalizer, mean, picked, normal, spread], 1)
        grad_x = torch.zeros_like(x, dtype=torch.float32)
        for chunk in vocabulary.chunks(x):
            states = x[chunk]
            for tile in vocabulary.tiles(x):
                logits = ctx.kept.pop((chunk.start, tile.start), None)
                if logits is None:
                    logits = vocabulary.tile_logits(states, weight, tile)
                offsets, tokens = None if bias is None else bias[tile], local[chunk] - tile.start
                grad = _gradient(logits, offsets, ctx.scale, tokens, rows[chunk], grads[2] is not None, x.dtype)
                grad_x[chunk].add_(vocabulary.backward(grad, states, weight, tile))
                if bias is not None and bias.requires_grad:
                    bias.main_grad[tile] += grad.sum(0, dtype=torch.float32)
        return grad_x.to(x.dtype), *[None] * 7


def _slices(length: int, size: int) -> list[slice]:
    size = -(-length // -(-length // max(1, size)))  # as few as `size` allows, but even
    return [slice(start, start + size) for start in range(0, length, size)]


def _scaled(logits: Tensor, bias: Tensor | None, scale: float, out: Tensor) -> Tensor:
    z = logits if bias is None else torch.add(logits, bias, out=out)
    return z if scale == 1 else torch.mul(z, scale, out=out)


def _owned(tokens: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """A safe column for each token, and whether it really is among the `width`. Both [N, 1]."""
    columns = tokens.clamp(0, width - 1)
    return columns[:, None], (columns == tokens)[:, None]


def _statistics(
    logits: Tensor, bias: Tensor | None, scale: float, tokens: Tensor, entropy: bool, scratch: Tensor
) -> Tensor:
    """[4, N] over a tile's tokens: the peak, sum of e^d and of d e^d for d = logit - peak, the picked logit."""
    if takes_triton(logits):
        from nemo_rl.mcore.fused import vocabulary as fused

        return fused.statistics(logits, bias, scale, tokens)
    first, second = scratch[:, : logits.numel()].unflatten(1, logits.shape)
    z = _scaled(logits, bias, scale, first)
    columns, owned = _owned(tokens, z.shape[1])
    picked = torch.where(owned, z.gather(1, columns), 0)[:, 0]
    peak = z.amax(1)
    z = torch.sub(z, peak[:, None], out=first)
    mass = exp(z, out=second if entropy else z)
    moment = z.mul_(mass).sum(1) if entropy else torch.zeros_like(peak)
    return torch.stack([peak, mass.sum(1), moment, picked])


def _gradient(
    logits: Tensor, bias: Tensor | None, scale: float, tokens: Tensor, rows: Tensor, entropy: bool, dtype: torch.dtype
) -> Tensor:
    """Overwrites `logits`."""
    if takes_triton(logits):
        from nemo_rl.mcore.fused import vocabulary as fused

        grad = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
        fused.gradient(logits, bias, scale, tokens, rows, grad)
        return grad
    normalizer, mean, picked, normal, spread = rows.split(1, 1)
    z = _scaled(logits, bias, scale, logits)
    factor = (z - mean).mul_(-scale * spread).add_(scale * normal) if entropy else scale * normal
    grad = exp(z.sub_(normalizer), out=z).mul_(factor)
    columns, owned = _owned(tokens, z.shape[1])
    return grad.scatter_add_(1, columns, torch.where(owned, picked * scale, 0)).to(dtype)
