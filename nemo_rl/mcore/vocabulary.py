"""Products with a matrix that has a row for each token, and is split by rows over tensor-parallel ranks.

Shapes: N states; V tokens; S, this rank's rows, of which the last may be padding.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl import budgets
from nemo_rl.mcore.kernels import add_product, affine, precise_affine
from nemo_rl.mcore.topology import Axis
from nemo_rl.models.weight import vocabulary_share

_CPU_BLOCK_BYTES = 1 << 20  # a CPU goes over the logits in blocks that stay in its cache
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

    def local_logits(self, x: Tensor, weight: Tensor) -> Tensor:
        local = precise_affine(x, weight)
        local[:, max(0, self.size - self.ranks.rank * self.share) :] = _NEVER
        return local

    def chunks(self, states: int, copies: int = 1) -> list[slice]:
        """The states whose logits are made at once, where `copies` of that size are needed."""
        return _slices(states, budgets.CHUNK_BYTES // (4 * copies * self.share))

    def backward(self, grad: Tensor, x: Tensor, weight: Any) -> Tensor:
        """The gradient of `x`, from that of its logits. The weight's goes straight into Megatron's `main_grad`."""
        if weight.requires_grad:
            add_product(weight.main_grad, grad.T, x)
        return affine(grad, weight.T)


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
        offsets = None if bias is None else bias.detach()
        ctx.kept, parts = {}, []
        for chunk in vocabulary.chunks(len(x)):
            logits = vocabulary.local_logits(x[chunk], weight)
            for block in blocks(logits):
                parts.append(_statistics(logits[block], offsets, scale, local[chunk][block], entropy))
            if (keep := keep - logits.nbytes) >= 0:
                ctx.kept[chunk.start] = logits
        statistics = torch.cat(parts, 1)[None]
        if ranks.size > 1:
            mine, statistics = statistics, statistics.new_empty(ranks.size, *statistics.shape[1:])
            torch.distributed.all_gather(list(statistics.split(1)), mine, group=ranks.group)
        peaks, masses, moments, picked = statistics.unbind(1)  # each [ranks, N]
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
        weight, bias, scale = ctx.weight, ctx.bias, ctx.scale
        offsets = None if bias is None else bias.detach()
        picked, normal, spread = (torch.zeros_like(mean) if grad is None else grad for grad in grads)
        rows = torch.stack([normalizer, mean, picked, normal, spread], 1)
        grad_x = torch.empty_like(x)
        for chunk in ctx.vocabulary.chunks(len(x)):
            logits = ctx.kept.pop(chunk.start, None)
            if logits is None:
                logits = ctx.vocabulary.local_logits(x[chunk], weight)
            grad = logits if x.dtype == logits.dtype else torch.empty_like(logits, dtype=x.dtype)
            for block in blocks(logits):
                arguments = (offsets, scale, local[chunk][block], rows[chunk][block], grads[2] is not None)
                _gradient(logits[block], *arguments, grad[block])
            grad_x[chunk] = ctx.vocabulary.backward(grad, x[chunk], weight)
            if bias is not None and bias.requires_grad:
                bias.main_grad += grad.sum(0, dtype=torch.float32)
        return grad_x, *[None] * 7


def _slices(length: int, size: int) -> list[slice]:
    size = -(-length // -(-length // max(1, size)))  # as few as `size` allows, but even
    return [slice(start, start + size) for start in range(0, length, size)]


def blocks(logits: Tensor) -> list[slice]:
    on_cpu = logits.device.type == "cpu"
    return _slices(len(logits), _CPU_BLOCK_BYTES // logits[0].nbytes if on_cpu else len(logits))


def _scaled(logits: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    return logits * scale if bias is None else (logits + bias).mul_(scale)


def _owned(tokens: Tensor, share: int) -> tuple[Tensor, Tensor]:
    """A safe column for each token, and whether it is really this rank's. Both [N, 1]."""
    columns = tokens.clamp(0, share - 1)
    return columns[:, None], (columns == tokens)[:, None]


def _statistics(logits: Tensor, bias: Tensor | None, scale: float, tokens: Tensor, entropy: bool) -> Tensor:
    """[4, N] over this rank's tokens: the peak, sum of e^d and of d e^d for d = logit - peak, the picked logit."""
    if logits.device.type == "cuda":
        from nemo_rl.mcore import fused

        return fused.statistics(logits, bias, scale, tokens)
    z = _scaled(logits, bias, scale)
    columns, owned = _owned(tokens, z.shape[1])
    picked = torch.where(owned, z.gather(1, columns), 0)[:, 0]
    peak = z.amax(1)
    mass = z.sub_(peak[:, None]).exp()
    moment = z.mul_(mass).sum(1) if entropy else torch.zeros_like(peak)
    return torch.stack([peak, mass.sum(1), moment, picked])


def _gradient(
    logits: Tensor, bias: Tensor | None, scale: float, tokens: Tensor, rows: Tensor, entropy: bool, out: Tensor
) -> None:
    if logits.device.type == "cuda":
        from nemo_rl.mcore import fused

        fused.gradient(logits, bias, scale, tokens, rows, out)
        return
    normalizer, mean, picked, normal, spread = rows.split(1, 1)
    z = _scaled(logits, bias, scale)
    factor = normal - spread * (z - mean) if entropy else normal
    grad = z.sub_(normalizer).exp_().mul_(factor * scale)
    columns, owned = _owned(tokens, z.shape[1])
    out.copy_(grad.scatter_add_(1, columns, torch.where(owned, picked * scale, 0)))
