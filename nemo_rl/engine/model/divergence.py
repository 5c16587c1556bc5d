"""The divergence of a student from a teacher, over a vocabulary that is split over tensor-parallel ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl.engine import kernels
from nemo_rl.engine.model.lm_head import Vocabulary
from nemo_rl.models.spec import Teacher


@dataclass(frozen=True)
class TeacherOutputs:
    """A teacher's final hidden states for a micro-batch, and its output layer."""

    teacher: Teacher
    states: Tensor
    weight: Tensor


def divergence(x: Tensor, weight: Tensor, outputs: TeacherOutputs, vocabulary: Vocabulary) -> Tensor:
    """One number for each of the student's states `x`."""
    x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=vocabulary.ranks.group)
    return _Divergence.apply(
        x, weight, outputs, vocabulary, kernels.on(x.device).kept_logit_bytes * torch.is_grad_enabled()
    )


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, outputs: TeacherOutputs, vocabulary: Vocabulary, keep: int
    ) -> Tensor:
        ctx.kept, values = {}, []
        for chunk in vocabulary.chunks(x, 4):
            value, gradients = _compare(x, weight, outputs, vocabulary, chunk)
            values.append(value)
            if (keep := keep - sum(part.nbytes for part in gradients)) >= 0:
                ctx.kept[chunk.start] = gradients
        ctx.save_for_backward(x)
        ctx.inputs = weight, outputs, vocabulary
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, outputs, vocabulary) = ctx.saved_tensors, ctx.inputs
        grad_x = torch.zeros_like(x, dtype=torch.float32)
        for chunk in vocabulary.chunks(x, 4):
            gradients = ctx.kept.pop(chunk.start, None)
            if gradients is None:
                _, gradients = _compare(x, weight, outputs, vocabulary, chunk)
            factor = grad[chunk, None] / outputs.teacher.temperature
            for tile, part in zip(vocabulary.tiles(x), gradients, strict=True):
                grad_x[chunk].add_(vocabulary.backward(part.mul_(factor).to(x.dtype), x[chunk], weight, tile))
        return grad_x.to(x.dtype), None, None, None, None


def _compare(
    x: Tensor, weight: Tensor, outputs: TeacherOutputs, vocabulary: Vocabulary, chunk: slice
) -> tuple[Tensor, list[Tensor]]:
    """The divergence of each state, and for each of this rank's tiles its gradient in the logits."""
    ranks, beta, temperature = vocabulary.ranks, outputs.teacher.beta, outputs.teacher.temperature
    models, tiles, found = ((x[chunk], weight), (outputs.states[chunk], outputs.weight)), [], []
    for tile in vocabulary.tiles(x):
        pair = [vocabulary.tile_logits(*model, tile) for model in models]
        tiles.append(pair if temperature == 1 else [z.div_(temperature) for z in pair])
        found.append(torch.stack([_normalizer(z) for z in tiles[-1]]))
    normalizers = ranks.all_gather(torch.stack(found)).logsumexp(0)
    sums = torch.zeros_like(normalizers)
    for student, teacher in tiles:
        # From here on `student` holds its probabilities, and `teacher` the gradients in its log-probs.
        log_s, log_t = student - normalizers[0, :, None], teacher - normalizers[1, :, None]
        sums[0] += _terms(log_s, log_t, torch.exp(log_s, out=student), beta, teacher)
        sums[1] += teacher.sum(1)
    if ranks.size > 1:
        dist.all_reduce(sums, group=ranks.group)
    return sums[0], [teacher.addcmul_(student, sums[1, :, None], value=-1) for student, teacher in tiles]


def _normalizer(logits: Tensor) -> Tensor:
    peak = logits.amax(1)
    below = logits - peak[:, None]
    return peak + below.exp_().sum(1).log()


def _terms(log_s: Tensor, log_t: Tensor, s: Tensor, beta: float, gradients: Tensor) -> Tensor:
    """A tile's part of each state's divergence. Fills `gradients`, up to a multiple of `s`, which has no effect."""
    if beta == 1:
        return torch.mul(s, log_s.sub_(log_t), out=gradients).sum(1)
    t = log_t.exp()
    if beta == 0:
        torch.neg(t, out=gradients)
        return t.mul_(log_t.sub_(log_s)).sum(1)
    log_mixture = torch.lerp(s, t, beta).clamp_(min=torch.finfo(s.dtype).tiny).log_()
    torch.mul(s, log_s.sub_(log_mixture), out=gradients).mul_(1 - beta)
    return gradients.sum(1) + beta * t.mul_(log_t.sub_(log_mixture)).sum(1)
