"""A decoding step's attention, which also stores the new keys and values.

A program serves the query heads of one KV head. A row's past is cut into parts, so that few rows still fill the GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.engine.kernels.attention import DecodeStep

_PROGRAMS = 512  # enough to fill a GPU
_PART = 512  # keys; a shorter past is not worth cutting
_BLOCK_ELEMENTS = 4096  # of keys that are read at once
_WARPS, _STAGES = 4, 3


def attend(step: DecodeStep, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The rows of a group read their prompt from one slot, and so mostly from the GPU's own cache."""
    stored, window = step.cache[layer], step.windows[layer]
    (rows, heads, size), (length, kv_heads) = query.shape, stored.shape[2:4]
    window = min(window or length, length)
    parts = triton.next_power_of_2(min(triton.cdiv(_PROGRAMS, rows * kv_heads), triton.cdiv(window, _PART)))
    out = query.new_empty(query.shape)
    partial = query.new_empty(rows, heads, parts, size + 2, dtype=torch.float32) if parts > 1 else out
    group, wide = (max(16, triton.next_power_of_2(x)) for x in (heads // kv_heads, size))
    _attend[kv_heads, rows, parts](
        *(query, key, value, stored[0], stored[1], step.positions, step.prefix_owners, step.prompt_lengths, partial),
        *(*query.stride()[:2], *key.stride()[:2], *value.stride()[:2], length, window),
        *(heads, kv_heads, size, parts, group, wide, min(128, max(32, _BLOCK_ELEMENTS // wide))),
        num_warps=_WARPS,
        num_stages=_STAGES if wide <= 128 else 1,  # or it would not fit in a small GPU's shared memory
    )
    if parts > 1:
        _join[rows * heads,](partial, out, size, parts, wide)
    return out


@triton.jit(
    do_not_specialize=["length", "window"],
    do_not_specialize_on_alignment=["positions", "prefix_owners", "prompt_lengths"],
)
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    prefix_owners: tl.tensor,
    prompt_lengths: tl.tensor,
    out: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    key_row: tl.tensor,
    key_head: tl.tensor,
    value_row: tl.tensor,
    value_head: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    parts: tl.constexpr,
    group: tl.constexpr,
    wide: tl.constexpr,
    block: tl.constexpr,
) -> None:
    kv_head, row, part = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    members, columns = tl.arange(0, group)[:, None], tl.arange(0, wide)[None, :]
    head, inside = kv_head * (heads // kv_heads) + members, columns < size
    real = members < heads // kv_heads
    position, prompt = tl.load(positions + row).to(tl.int32), tl.load(prompt_lengths + row).to(tl.int32)
    owner = tl.load(prefix_owners + row)
    q = tl.load(query + row * query_row + head * query_head + columns, real & inside, 0.0)
    k = tl.load(key + row * key_row + kv_head * key_head + columns, inside, 0.0)
    v = tl.load(value + row * value_row + kv_head * value_head + columns, inside, 0.0)
    newest = ((row * length + position) * kv_heads + kv_head) * size + columns
    if part == 0:
        tl.store(keys + newest, k, inside)
        tl.store(values + newest, v, inside)

    # Every part starts from the new token's score, so that its peak is finite. Only the first counts that token.
    scale: tl.constexpr = size**-0.5
    peak = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale
    mass = tl.zeros_like(peak) + (part == 0).to(tl.float32)
    total = mass[:, None] * v.to(tl.float32)
    for start in range(tl.maximum(0, position + 1 - window) + part * block, position, parts * block):
        places = start + tl.arange(0, block)
        past = places < position
        where = ((tl.where(places < prompt, owner, row) * length + places) * kv_heads + kv_head)[:, None] * size
        scores = tl.dot(q, tl.trans(tl.load(keys + where + columns, past[:, None] & inside, 0.0))) * scale
        scores = tl.where(past[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shrink, terms = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        seen = tl.load(values + where + columns, past[:, None] & inside, 0.0)
        total = tl.dot(terms.to(seen.dtype), seen, total * shrink[:, None])
        mass, peak = mass * shrink + tl.sum(terms, 1), higher
    if parts == 1:
        tl.store(out + (row * heads + head) * size + columns, total / mass[:, None], real & inside)
    else:
        out += ((row * heads + head) * parts + part) * (size + 2)
        tl.store(out + columns, total, real & inside)
        tl.store(out + size, peak[:, None], real)
        tl.store(out + size + 1, mass[:, None], real)


@triton.jit
def _join(partial: tl.tensor, out: tl.tensor, size: tl.constexpr, parts: tl.constexpr, wide: tl.constexpr) -> None:
    head, columns = tl.program_id(0), tl.arange(0, wide)
    partial += (head * parts + tl.arange(0, parts)) * (size + 2)
    peaks = tl.load(partial + size)
    weights = tl.exp(peaks - tl.max(peaks))
    totals = tl.load(partial[:, None] + columns[None, :], columns[None, :] < size, 0.0)
    mass = tl.sum(weights * tl.load(partial + size + 1))
    tl.store(out + head * size + columns, tl.sum(weights[:, None] * totals, 0) / mass, columns < size)
