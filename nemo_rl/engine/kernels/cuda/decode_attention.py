"""A decoding step's attention over the paged KV cache, which also stores the new keys and values.

A program serves the query heads of one KV head. A row's past is cut into parts, so that few rows still fill the GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.engine.kernels.attention import DecodeStep
from nemo_rl.models.budgets import BLOCK_TOKENS

_PROGRAMS = 512  # enough to fill a GPU
_PART = 512  # keys; a shorter past is not worth cutting
_TILE_BYTES = 8192  # of keys that are read at once
_WARPS, _STAGES = 4, 3


def attend(
    step: DecodeStep, layer: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """The rows of a group have the same blocks for their prompt, and so read it mostly from the GPU's own cache."""
    (rows, heads, size), kv_heads, longest = query.shape, key.shape[1], step.block_table.shape[1] * BLOCK_TOKENS
    window = min(step.windows[layer] or longest, longest)
    parts = triton.next_power_of_2(min(triton.cdiv(_PROGRAMS, rows * kv_heads), triton.cdiv(window, _PART)))
    out = query.new_empty(query.shape)
    partial = query.new_empty(rows, heads, parts, size + 2, dtype=torch.float32) if parts > 1 else out
    group, wide = (max(16, triton.next_power_of_2(x)) for x in (heads // kv_heads, size))
    tile = min(128, max(64, _TILE_BYTES // wide) // query.itemsize)
    _attend[kv_heads, rows, parts](
        *(query, key, value, sinks, step.addresses[2 * layer :], step.block_table, step.slots, step.positions, partial),
        *(*query.stride()[:2], *key.stride()[:2], *value.stride()[:2], step.block_table.stride(0), window),
        *(heads, kv_heads, size, parts, group, wide, tile, BLOCK_TOKENS),
        num_warps=_WARPS,
        num_stages=_STAGES if wide * query.itemsize <= 256 else 1,  # or it would not fit in a small GPU's shared memory
    )
    if parts > 1:
        _join[rows * heads,](partial, out, size, parts, wide)
    return out


@triton.jit(do_not_specialize=["table_row", "window"], do_not_specialize_on_alignment=["slots", "positions"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sinks: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    key_row: tl.tensor,
    key_head: tl.tensor,
    value_row: tl.tensor,
    value_head: tl.tensor,
    table_row: tl.tensor,
    window: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    parts: tl.constexpr,
    group: tl.constexpr,
    wide: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    kv_head, row, part = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    members, columns = tl.arange(0, group)[:, None], tl.arange(0, wide)[None, :]
    head, inside = kv_head * (heads // kv_heads) + members, columns < size
    real = members < heads // kv_heads
    position = tl.load(positions + row).to(tl.int32)
    table += tl.load(slots + row) * table_row
    keys = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(key.dtype.element_ty)), 16)
    values = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(key.dtype.element_ty)), 16)
    q = tl.load(query + row * query_row + head * query_head + columns, real & inside, 0.0)
    k = tl.load(key + row * key_row + kv_head * key_head + columns, inside, 0.0)
    v = tl.load(value + row * value_row + kv_head * value_head + columns, inside, 0.0)
    newest = tl.load(table + position // block).to(tl.int64) * block + position % block
    newest = (newest * kv_heads + kv_head) * size + columns
    if part == 0:
        tl.store(keys + newest, k, inside)
        tl.store(values + newest, v, inside)

    # Every part starts from the new token's score, so that its peak is finite. Only the first counts that token.
    scale: tl.constexpr = size**-0.5
    peak = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale
    mass = tl.zeros_like(peak) + (part == 0).to(tl.float32)
    total = mass[:, None] * v.to(tl.float32)
    if sinks is not None:
        sink = tl.sum(tl.load(sinks + head, real, 0.0).to(tl.float32), 1)
        top = tl.maximum(peak, sink)
        total *= tl.exp(peak - top)[:, None]
        mass, peak = mass * (tl.exp(peak - top) + tl.exp(sink - top)), top
    for start in range(tl.maximum(0, position + 1 - window) + part * tile, position, parts * tile):
        places = start + tl.arange(0, tile)
        past = places < position
        stored = tl.load(table + places // block, past, 0).to(tl.int64) * block + places % block
        where = (stored * kv_heads + kv_head)[:, None] * size
        seen = tl.load(keys + where + columns, past[:, None] & inside, 0.0)
        scores = tl.dot(q, tl.trans(seen), input_precision="ieee") * scale
        scores = tl.where(past[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shrink, terms = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        seen = tl.load(values + where + columns, past[:, None] & inside, 0.0)
        total = tl.dot(terms.to(seen.dtype), seen, total * shrink[:, None], input_precision="ieee")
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
