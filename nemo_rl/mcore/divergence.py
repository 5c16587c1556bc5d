"""The divergence of a student from a teacher, over a vocabulary that is split over tensor-parallel ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl import budgets
from nemo_rl.mcore.vocabulary import Vocabulary, blocks
from nemo_rl.policy import Teacher


@dataclass(frozen=True)
class Lesson:
    """A teacher's final hidden states for a micro-batch, and its output layer."""

    teacher: Teacher
    states: Tensor
    weight: Tensor


def divergence(x: Tensor, weight: Tensor, lesson: Lesson, vocabulary: Vocabulary) -> Tensor:
    """One number for each of the student's states `x`."""
    x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=vocabulary.ranks.group)
    return _Divergence.apply(x, weight, lesson, vocabulary, budgets.KEPT_BYTES[x.device.type] * torch.is_grad_enabled())


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, lesson: Lesson, vocabulary: Vocabulary, keep: int) -> Tensor:
        ctx.kept, values = {}, []
        for chunk in vocabulary.chunks(len(x), 4):
            value, slopes = _compare(x, weight, lesson, vocabulary, chunk)
            values.append(value)
            if (keep := keep - slopes.nbytes) >= 0:
                ctx.kept[chunk.start] = slopes
        ctx.save_for_backward(x)
        ctx.inputs = weight, lesson, vocabulary
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, lesson, vocabulary), parts = ctx.saved_tensors, ctx.inputs, []
        for chunk in vocabulary.chunks(len(x), 4):
            slopes = ctx.kept.pop(chunk.start, None)
            if slopes is None:
                _, slopes = _compare(x, weight, lesson, vocabulary, chunk)
            slopes.mul_(grad[chunk, None] / lesson.teacher.temperature)
            parts.append(vocabulary.backward(slopes.to(x.dtype), x[chunk], weight))
        return torch.cat(parts), None, None, None, None


def _compare(x: Tensor, weight: Tensor, lesson: Lesson, vocabulary: Vocabulary, chunk: slice) -> tuple[Tensor, Tensor]:
    """The divergence of each state, and its slope in each of this rank's logits."""
    ranks, beta, temperature = vocabulary.ranks, lesson.teacher.beta, lesson.teacher.temperature
    student = vocabulary.local_logits(x[chunk], weight)
    teacher = vocabulary.local_logits(lesson.states[chunk], lesson.weight)
    if temperature != 1:
        student, teacher = student.div_(temperature), teacher.div_(temperature)
    normalizers = torch.stack([torch.cat([z[b].logsumexp(1) for b in blocks(z)]) for z in (student, teacher)])
    if ranks.size > 1:
        every = [torch.empty_like(normalizers) for _ in range(ranks.size)]
        dist.all_gather(every, normalizers, group=ranks.group)
        normalizers = torch.stack(every).logsumexp(0)
    sums = torch.empty_like(normalizers)
    for b in blocks(student):
        # From here on `student` holds its probabilities, and `teacher` the slopes in its log-probs.
        log_s, log_t = student[b] - normalizers[0, b, None], teacher[b] - normalizers[1, b, None]
        sums[0, b] = _terms(log_s, log_t, torch.exp(log_s, out=student[b]), beta, teacher[b])
        sums[1, b] = teacher[b].sum(1)
    if ranks.size > 1:
        dist.all_reduce(sums, group=ranks.group)
    return sums[0], teacher.addcmul_(student, sums[1, :, None], value=-1)


def _terms(log_s: Tensor, log_t: Tensor, s: Tensor, beta: float, slopes: Tensor) -> Tensor:
    """This rank's part of each state's divergence. Fills `slopes`, up to a multiple of `s`, which has no effect."""
    if beta == 1:
        return torch.mul(s, log_s.sub_(log_t), out=slopes).sum(1)
    t = log_t.exp()
    if beta == 0:
        torch.neg(t, out=slopes)
        return t.mul_(log_t.sub_(log_s)).sum(1)
    log_mixture = torch.lerp(s, t, beta).clamp_(min=torch.finfo(s.dtype).tiny).log_()
    torch.mul(s, log_s.sub_(log_mixture), out=slopes).mul_(1 - beta)
    return slopes.sum(1) + beta * t.mul_(log_t.sub_(log_mixture)).sum(1)
