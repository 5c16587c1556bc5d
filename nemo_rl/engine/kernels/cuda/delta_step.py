"""A decoding step of a gated delta net, which reads and writes each row's state once, where it lies in the cache."""

import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.engine.kernels.attention import DecodeStep
from nemo_rl.engine.kernels.delta_rule import EPSILON

_CHANNELS, _VALUES = 512, 32  # of one program


def recur(step: DecodeStep, layer: int, x: Tensor, conv: Tensor, gates: Tensor, key_size: int) -> Tensor:
    (rows, heads, channels), per_head, addresses = x.shape, gates.shape[3], step.addresses[2 * layer :]
    mixed, value_size = x.new_empty(x.shape), (channels - 2 * key_size) // per_head
    grid = rows, triton.cdiv(heads * channels, _CHANNELS)
    _convolve[grid](
        x.contiguous(), conv.contiguous(), addresses, step.slots, mixed, heads * channels, conv.shape[2], _CHANNELS
    )
    out = x.new_empty(rows, heads, per_head, value_size)
    sizes = heads, per_head, key_size, value_size, triton.next_power_of_2(key_size), _VALUES
    _update[rows, heads * per_head, triton.cdiv(value_size, _VALUES)](
        mixed, gates.contiguous(), addresses, step.slots, out, EPSILON, *sizes
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    addresses: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    real = columns < size
    history = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(x.dtype.element_ty)), 16)
    history += tl.load(slots + row) * (width - 1) * size + columns
    newer = tl.load(x + row * size + columns, real, 0.0)
    total = newer.to(tl.float32) * tl.load(weight + columns * width + width - 1, real, 0.0).to(tl.float32)
    for back in tl.static_range(width - 2, -1, -1):  # each input moves one place towards the past
        older = tl.load(history + back * size, real, 0.0)
        tl.debug_barrier()  # threads may share an element, and all must have read it
        tl.store(history + back * size, newer, real)
        total += older.to(tl.float32) * tl.load(weight + columns * width + back, real, 0.0).to(tl.float32)
        newer = older
    tl.store(out + row * size + columns, total * tl.sigmoid(total), real)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _update(
    x: tl.tensor,
    gates: tl.tensor,
    addresses: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    eps: tl.constexpr,
    heads: tl.constexpr,
    per_head: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    wide: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, value_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, member = row * heads + value_head // per_head, value_head % per_head
    keys, values = tl.arange(0, wide), tl.program_id(2) * block + tl.arange(0, block)
    x += head * (2 * key_size + per_head * value_size)
    q = tl.load(x + keys, keys < key_size, 0.0).to(tl.float32)
    k = tl.load(x + key_size + keys, keys < key_size, 0.0).to(tl.float32)
    v = tl.load(x + 2 * key_size + member * value_size + values, values < value_size, 0.0).to(tl.float32)
    scale: tl.constexpr = key_size**-0.5
    q, k = q * tl.rsqrt(tl.sum(q * q) + eps) * scale, k * tl.rsqrt(tl.sum(k * k) + eps)
    g, beta = tl.load(gates + 2 * head * per_head + member), tl.load(gates + (2 * head + 1) * per_head + member)
    places = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(tl.float32)), 16)
    places += (tl.load(slots + row) * heads * per_head + value_head) * key_size * value_size
    places += keys[:, None] * value_size + values[None, :]
    real = (keys < key_size)[:, None] & (values < value_size)[None, :]
    state = tl.load(places, real, 0.0) * tl.exp(g)
    state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
    tl.store(places, state, real)
    tl.store(out + (head * per_head + member) * value_size + values, tl.sum(state * q[:, None], 0), values < value_size)
