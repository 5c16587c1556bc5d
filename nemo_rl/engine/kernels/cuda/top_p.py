"""Top-p's threshold with no sort: positive floats are ordered as their bits are, so it is found three bits a pass."""

import triton
import triton.language as tl
from torch import Tensor


def threshold(mass: Tensor, top_p: float) -> Tensor:
    """[B, 1]: the largest mass that, with all those above it, makes up `top_p` of its row. No mass exceeds 1."""
    out = mass.new_empty(len(mass), 1)
    _threshold[len(mass),](mass, top_p * mass.sum(1), out, mass.stride(0), mass.shape[1], 2048, num_warps=16)
    return out


@triton.jit
def _threshold(
    mass: tl.tensor, targets: tl.tensor, out: tl.tensor, stride: tl.tensor, size: tl.tensor, block: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    wanted, bits = tl.load(targets + row), tl.zeros((), tl.int32)
    for digit in range(10):
        trials = bits + (tl.arange(0, 8) << (27 - 3 * digit))
        sums = tl.zeros((8, block), tl.float32)
        for start in range(0, size, block):
            columns = start + tl.arange(0, block)[None, :]
            some = tl.load(mass + row * stride + columns, columns < size, 0.0)
            sums += tl.where(some >= trials.to(tl.float32, bitcast=True)[:, None], some, 0.0)
        bits = tl.max(tl.where(tl.sum(sums, 1) >= wanted, trials, bits))
    tl.store(out + row, bits.to(tl.float32, bitcast=True))
