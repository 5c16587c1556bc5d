"""A decoding step's attention over the paged KV cache, which also stores the new keys and values.

A program serves the query heads of one KV head. A row's past is cut into parts, so that few rows still fill the GPU.
A matmul has room for more queries than that, so the rows of a group read their prompt together, in further programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.engine.kernels.attention import DecodeStep
from nemo_rl.models.budgets import BLOCK_TOKENS

_PROGRAMS = 512  # enough to fill a GPU
_PART = 256  # keys; a shorter past is not worth cutting
_QUERIES = 16  # the fewest that a matmul takes
_TILE_BYTES = 8192  # of keys that are read at once
_WARPS, _STAGES = 4, 3


def attend(
    step: DecodeStep, layer: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> Tensor:
    (rows, heads, size), kv_heads, longest = query.shape, key.shape[1], step.block_table.shape[1] * BLOCK_TOKENS
    window = min(step.windows[layer] or longest, longest)
    queries, wide = max(_QUERIES, triton.next_power_of_2(heads // kv_heads)), max(16, triton.next_power_of_2(size))
    team = 1 if step.windows[layer] else queries // (heads // kv_heads)  # the rows that read a prompt together
    parts = min(triton.cdiv(_PROGRAMS, rows * kv_heads), triton.cdiv(window, _PART)) * (1 + (team > 1))
    partial = query.new_empty(rows, heads, parts, size + 4, dtype=torch.float32)
    _attend[kv_heads, rows, parts](
        *(query, key, value, sinks, step.addresses[2 * layer :], step.block_table, step.slots, step.positions),
        *(step.members, step.shared, partial),
        *(*query.stride()[:2], *key.stride()[:2], *value.stride()[:2], step.block_table.stride(0), window),
        *(heads, kv_heads, size, team, queries, wide, _tile(wide, query.itemsize), BLOCK_TOKENS),
        num_warps=_WARPS,
        num_stages=_STAGES if wide * query.itemsize <= 256 else 1,  # or it would not fit in a small GPU's shared memory
    )
    out, padded = query.new_empty(query.shape), triton.next_power_of_2(parts)
    _join[rows * heads,](partial, out, parts, size, padded, wide, num_warps=1 if padded <= 8 else 4)
    return out


def _tile(head_size: int, itemsize: int) -> int:
    """The keys that a program reads at once."""
    return min(128, max(64, _TILE_BYTES // head_size) // itemsize)


@triton.jit(
    do_not_specialize=["table_row", "window"],
    do_not_specialize_on_alignment=["slots", "positions", "members", "shared"],
)
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sinks: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    members: tl.tensor,
    shared: tl.tensor,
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
    team: tl.constexpr,
    queries: tl.constexpr,
    wide: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """For each head and part, writes the sum of the weighted values, the peak score, and the sum of the weights."""
    kv_head, row, part = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    lanes, columns, parts = tl.arange(0, queries)[:, None], tl.arange(0, wide)[None, :], tl.num_programs(2)
    head, teammate = kv_head * (heads // kv_heads) + lanes % (heads // kv_heads), lanes // (heads // kv_heads)
    inside, real = columns < size, teammate == 0
    position = tl.load(positions + row).to(tl.int32)
    first, end, is_first_part = tl.maximum(0, position + 1 - window), position, part == 0
    out += (((row + teammate) * heads + head) * parts + part) * (size + 4)
    if team > 1:  # the first half of the parts read the shared prompt, and the second half the rest
        parts //= 2
        first, is_first_part = tl.load(shared + row).to(tl.int32), part == parts
        if part < parts:
            member = tl.load(members + row)
            if member % team != 0:
                return
            real = (teammate < team) & (row + teammate < tl.num_programs(1))
            real &= tl.load(members + row + teammate, real, 0) == member + teammate
            first, end = 0, first
        part %= parts
    table += tl.load(slots + row) * table_row
    keys = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(key.dtype.element_ty)), 16)
    values = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(key.dtype.element_ty)), 16)
    q = tl.load(query + (row + teammate) * query_row + head * query_head + columns, real & inside, 0.0)

    scale: tl.constexpr = size**-0.5
    peak = tl.full((queries,), -1e30, tl.float32)
    mass, total = tl.zeros((queries,), tl.float32), tl.zeros((queries, wide), tl.float32)
    if is_first_part:  # it stores the new token, and counts that and any sink
        k = tl.load(key + row * key_row + kv_head * key_head + columns, inside, 0.0)
        v = tl.load(value + row * value_row + kv_head * value_head + columns, inside, 0.0)
        newest = tl.load(table + position // block).to(tl.int64) * block + position % block
        newest = (newest * kv_heads + kv_head) * size + columns
        tl.store(keys + newest, k, inside)
        tl.store(values + newest, v, inside)
        peak = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale
        mass, total = mass + 1, total + v.to(tl.float32)
        if sinks is not None:
            sink = tl.sum(tl.load(sinks + head, real, 0.0).to(tl.float32), 1)
            top = tl.maximum(peak, sink)
            total *= tl.exp(peak - top)[:, None]
            mass, peak = tl.exp(peak - top) + tl.exp(sink - top), top
    for start in range(first + part * tile, end, parts * tile):
        places = start + tl.arange(0, tile)
        past = places < end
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
    tl.store(out + columns, total, real & inside)
    tl.store(out + size, peak[:, None], real)
    tl.store(out + size + 1, mass[:, None], real)


@triton.jit(do_not_specialize=["parts"])
def _join(
    partial: tl.tensor, out: tl.tensor, parts: tl.tensor, size: tl.constexpr, padded: tl.constexpr, wide: tl.constexpr
) -> None:
    head, part, columns = tl.program_id(0), tl.arange(0, padded), tl.arange(0, wide)
    partial += (head * parts + part) * (size + 4)
    peaks = tl.load(partial + size, part < parts, -1e30)
    weights = tl.exp(peaks - tl.max(peaks))
    totals = tl.load(partial[:, None] + columns[None, :], (part < parts)[:, None] & (columns < size)[None, :], 0.0)
    mass = tl.sum(weights * tl.load(partial + size + 1, part < parts, 0.0))
    tl.store(out + head * size + columns, tl.sum(weights[:, None] * totals, 0) / mass, columns < size)
