"""The key/value cache: a slot of fixed length for each row being decoded."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from nemo_rl.mcore import attention
from nemo_rl.mcore.attention import Attend
from nemo_rl.mcore.kernels import upload
from nemo_rl.mcore.model import Stage
from nemo_rl.mcore.packing import Run


def token_bytes(stage: Stage) -> int:
    return 2 * len(stage.span) * stage.kv_heads * stage.architecture.head_size * stage.dtype.itemsize


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU a page takes memory only once it is written, so replies that end early cost none for the rest."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class Cache:
    """The live rows fill the first slots, so attention reads them in place, with no gather."""

    def __init__(self, stage: Stage, slots: int, length: int) -> None:
        a, self._device = stage.architecture, stage.topology.device
        self._flash, self._windows, self.length = stage.flash, stage.windows, length
        shape = (len(stage.span), 2, slots, length, stage.kv_heads, a.head_size)
        self._data = _zeros(shape, stage.dtype, self._device)
        self._layers = [tuple(layer.flatten(1, 2)) for layer in self._data]  # keys, values: [slots * length, ...]
        self._starts = torch.arange(slots, device=self._device) * length

    def move(self, source: int, target: int, length: int) -> None:
        self._data[:, :, target, :length] = self._data[:, :, source, :length]

    def prefilling(self, run: Run, prompts: Sequence[np.ndarray], first_slot: int) -> Attend:
        """Attention over a run of prompts that also stores them. `prompts` has each new slot's places in it."""
        attend = attention.over(run.segments, self._flash, self._device, self._windows)
        sources = upload(np.concatenate(prompts), self._device)
        places = [slot * self.length + np.arange(len(own)) for slot, own in enumerate(prompts, first_slot)]
        targets = upload(np.concatenate(places), self._device)

        def store_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._store(layer, targets, key[sources], value[sources])
            return attend(layer, query, key, value)

        return store_and_attend

    def stepping(self, positions: Tensor, kin: Tensor, longest: int) -> Attend:
        """Attention for one new token in each of the first slots, none of which reaches past `longest`.

        `kin` is [2, rows]: the first slot that has each row's prompt, and that prompt's length. A GPU reads the
        prompt there for all its rows, and so mostly from its own cache.
        """
        if self._flash:
            from nemo_rl.mcore.fused.cache import attend

            return lambda layer, q, k, v: attend(q, k, v, self._data[layer], positions, kin, self._windows[layer])
        rows = len(positions)
        targets = self._starts[:rows] + positions
        windows, masks = attention.binding(self._windows, longest), {}
        for window in set(windows):
            behind = positions[:, None, None, None] - torch.arange(longest, device=self._device)
            unseen = (behind < 0) | (behind >= window) if window else behind < 0
            masks[window] = self._data.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
        live = self._data[:, :, :rows, :longest].transpose(3, 4).flatten(0, 1).unbind()

        def store_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._store(layer, targets, key, value)
            # The query heads that share a key head stand in as positions of one head.
            grouped, mask = query.unflatten(1, (key.shape[1], -1)), masks[windows[layer]]
            return scaled_dot_product_attention(grouped, live[2 * layer], live[2 * layer + 1], mask).flatten(1, 2)

        return store_and_attend

    def _store(self, layer: int, targets: Tensor, key: Tensor, value: Tensor) -> None:
        keys, values = self._layers[layer]
        keys.index_copy_(0, targets, key)
        values.index_copy_(0, targets, value)
