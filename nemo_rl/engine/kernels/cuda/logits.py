"""`Kernels.logit_statistics` and `Kernels.logit_gradient`, each of which reads every logit once."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def statistics(logits: Tensor, bias: Tensor | None, scale: float, labels: Tensor) -> Tensor:
    rows, width = logits.shape
    out = logits.new_empty(4, rows)
    _statistics[rows,](logits, bias, labels, out, scale, rows, width, bias is not None, _BLOCK, num_warps=8)
    return out


def gradient(logits: Tensor, bias: Tensor | None, scale: float, labels: Tensor, rows: Tensor, out: Tensor) -> None:
    count, width = logits.shape
    grid = count, triton.cdiv(width, _BLOCK)
    _gradient[grid](logits, bias, labels, rows, out, scale, width, bias is not None, _BLOCK, num_warps=8)


@triton.jit
def _scaled(
    logits: tl.tensor, bias: tl.tensor, columns: tl.tensor, scale: tl.tensor, width: tl.tensor, biased: tl.constexpr
) -> tl.tensor:
    z = tl.load(logits + columns, mask=columns < width, other=0.0)
    if biased:
        z += tl.load(bias + columns, mask=columns < width, other=0.0).to(tl.float32)
    return tl.where(columns < width, z * scale, -1e37)


@triton.jit(do_not_specialize=["rows"])
def _statistics(
    logits: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    biased: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row)
    peak, mass, moment, picked = -1e37, 0.0, 0.0, 0.0
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        z = _scaled(logits + row * width, bias, columns, scale, width, biased)
        higher = tl.maximum(peak, tl.max(z))
        shrink, terms = tl.exp(peak - higher), tl.exp(z - higher)
        moment = shrink * moment + shrink * mass * (peak - higher) + tl.sum(terms * (z - higher))
        mass = shrink * mass + tl.sum(terms)
        picked += tl.sum(tl.where((columns == label) & (columns < width), z, 0.0))
        peak = higher
    tl.store(out + row, peak)
    tl.store(out + rows + row, mass)
    tl.store(out + 2 * rows + row, moment)
    tl.store(out + 3 * rows + row, picked)


@triton.jit
def _gradient(
    logits: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    width: tl.tensor,
    biased: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    z = _scaled(logits + row * width, bias, columns, scale, width, biased)
    about = rows + 5 * row
    normalizer, mean = tl.load(about), tl.load(about + 1)
    picked, normal, spread = tl.load(about + 2), tl.load(about + 3), tl.load(about + 4)
    probability = tl.exp(z - normalizer)
    grad = (
        probability * normal
        - probability * (z - mean) * spread
        + tl.where(columns == tl.load(labels + row), picked, 0.0)
    )
    tl.store(out + row * width + columns, (grad * scale).to(out.dtype.element_ty), mask=columns < width)
