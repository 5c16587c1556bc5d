"""The memory of the paged KV cache: for each layer a tensor of keys and one of values, made of blocks of tokens.

It lasts for one round of decoding. As many of its tensors as fit lie in memory that is lent to it,
the gradient buffer. The others are allocated, and so take the place of training's activations.
"""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from nemo_rl.engine.model.stage import Stage
from nemo_rl.models.budgets import BLOCK_TOKENS


def _token_bytes(stage: Stage) -> int:
    """In one of the tensors."""
    return stage.kv_heads * stage.architecture.head_size * stage.dtype.itemsize


def tokens_that_fit(stage: Stage, lent: Sequence[Tensor], new_bytes: int) -> int:
    tensors, token = 2 * len(stage.span), _token_bytes(stage)
    # The end of each lent buffer may be too short for a whole tensor.
    with_lent = (new_bytes + sum(buffer.nbytes for buffer in lent)) // (tensors + len(lent))
    return max(new_bytes // tensors, with_lent) // token


def allocate(stage: Stage, blocks: int, lent: Sequence[Tensor]) -> list[Tensor]:
    """Each layer's keys, then its values, with the spare block besides. They hold whatever the memory held."""
    shape = ((blocks + 1) * BLOCK_TOKENS, stage.kv_heads, stage.architecture.head_size)
    size, count = shape[0] * _token_bytes(stage), 2 * len(stage.span)
    parts = (
        buffer.view(torch.uint8)[n * size : (n + 1) * size] for buffer in lent for n in range(buffer.nbytes // size)
    )
    tensors = [part.view(stage.dtype).view(shape) for part in islice(parts, count)]
    device = stage.topology.device
    return tensors + [torch.empty(shape, dtype=stage.dtype, device=device) for _ in range(count - len(tensors))]
