"""The memory of the paged KV cache: for each layer a tensor of keys and one of values, made of blocks of tokens.

A delta net has instead two states for each slot. The cache lasts for one round of decoding. As many of its tensors as
fit lie in memory that is lent to it, the gradient buffer. The others are allocated, in the place of training's
activations.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_rl.engine.model.stage import Stage
from nemo_rl.models.budgets import BLOCK_TOKENS

_ALIGNMENT = 16  # bytes


def _shapes(stage: Stage, tokens: int, slots: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    a, found = stage.architecture, list[tuple[tuple[int, ...], torch.dtype]]()
    for layer in stage.span:
        if (d := a.delta_net) and a.is_recurrent(layer):
            heads, per_head = d.key_heads // stage.topology.tensor.size, d.value_heads // d.key_heads
            found.append(((slots, d.conv - 1, heads, sum(d.channels) // d.key_heads), stage.dtype))
            found.append(((slots, heads, per_head, d.key_size, d.value_size), torch.float32))
        else:
            found += [((tokens, stage.kv_heads, a.head_size), stage.dtype)] * 2
    return found


def _bytes(stage: Stage, tokens: int, slots: int) -> list[int]:
    return [math.prod(shape) * dtype.itemsize for shape, dtype in _shapes(stage, tokens, slots)]


def capacity(stage: Stage, lent: Sequence[Tensor], new_bytes: int, rows: int, length: int) -> tuple[int, int]:
    """The tokens and the slots that fit, for up to so many rows.

    Rows are on average half of `length` while they run.
    """
    token, slot = max(1, sum(_bytes(stage, 1, 0))), sum(_bytes(stage, 0, 1))
    if a := stage.architecture.experts:  # the log of routes
        token += 2 * a.per_token * len(stage.expert_layers)
    # The end of each lent buffer may be too short for a whole tensor.
    tensors = 2 * len(stage.span)
    total = max(new_bytes, (new_bytes + sum(buffer.nbytes for buffer in lent)) * tensors // (tensors + len(lent)))
    slots = max(1, min(rows, total // (slot + token * length // 2 + 1))) if slot else rows
    return (total - (slots + 1) * slot) // token, slots


def allocate(stage: Stage, blocks: int, slots: int, lent: Sequence[Tensor]) -> list[Tensor]:
    """Each layer's two tensors, with the spare block and the spare slot besides. They hold whatever the memory held."""
    free, tensors = [buffer.view(torch.uint8) for buffer in lent], []
    for shape, dtype in _shapes(stage, (blocks + 1) * BLOCK_TOKENS, slots + 1):
        size = math.prod(shape) * dtype.itemsize
        if (home := next((n for n, buffer in enumerate(free) if len(buffer) >= size), None)) is None:
            tensors.append(torch.empty(shape, dtype=dtype, device=stage.topology.device))
        else:
            tensors.append(free[home][:size].view(dtype).view(shape))
            free[home] = free[home][size + -size % _ALIGNMENT :]
    return tensors
