"""The KV cache: a slot of fixed length for each row being decoded."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from nemo_rl.engine.kernels.attention import Attend, DecodeStep
from nemo_rl.engine.model.packed import PackedSequence
from nemo_rl.engine.model.stage import Stage


def token_bytes(stage: Stage) -> int:
    return 2 * len(stage.span) * stage.kv_heads * stage.architecture.head_size * stage.dtype.itemsize


class KVCache:
    """The live rows fill the first slots, so attention reads them in place, with no gather."""

    def __init__(self, stage: Stage, slots: int, length: int) -> None:
        self._stage, self.length = stage, length
        shape = (len(stage.span), 2, slots, length, stage.kv_heads, stage.architecture.head_size)
        self._data = stage.kernels.kv_cache_zeros(shape, stage.dtype)

    def move(self, source: int, target: int, length: int) -> None:
        self._data[:, :, target, :length] = self._data[:, :, source, :length]

    def prefill_attention(self, packed: PackedSequence, prompts: Sequence[np.ndarray], first_slot: int) -> Attend:
        """Attention over packed prompts that also stores them. `prompts` has each new slot's indices in `packed`."""
        attend, upload = self._stage.attention_over(packed), self._stage.kernels.upload
        sources = upload(np.concatenate(prompts))
        indices = [slot * self.length + np.arange(len(own)) for slot, own in enumerate(prompts, first_slot)]
        targets = upload(np.concatenate(indices))

        def store_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            for stored, new in zip(self._data[layer].flatten(1, 2), (key, value), strict=True):
                stored.index_copy_(0, targets, new[sources])
            return attend(layer, query, key, value)

        return store_and_attend

    def decode_attention(
        self, positions: Tensor, prefix_owners: Tensor, prompt_lengths: Tensor, longest: int
    ) -> Attend:
        step = DecodeStep(self._data, positions, prefix_owners, prompt_lengths, longest, self._stage.windows)
        return self._stage.kernels.decode_attention(step, self._stage.flash)
