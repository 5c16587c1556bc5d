"""LoRA on a linear that stacks several of Hugging Face's, such as the query, key and value projections."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.models.weight import Weight


class WithLoRA(nn.Module):
    """`lora_A` and `lora_B` stack the matrices of those linears' adapters."""

    weight: Tensor
    bias: Tensor | None
    lora_A: Tensor
    lora_B: Tensor
    tp_group: Any
    sequence_parallel: bool
    lora_scale: float | None = None  # None with no adapter
    _decoding_B: Tensor | None = None

    def add_lora(self, own: Weight, down: Weight, up: Weight, scale: float) -> None:
        """`own` is the linear's weight, of whose parts the adapter may cover only some."""
        ranks = self.tp_group.size()
        self.lora_scale = scale
        shapes = replace(own, transposed=False).shapes()
        self._blocks = [
            (rows // (ranks if up.split == 0 else 1), name.removesuffix("weight") + "lora_B.weight" in up.shapes())
            for name, (rows, _) in shapes.items()
        ]
        for name, weight in (("lora_A", down), ("lora_B", up)):
            matrix: Any = nn.Parameter(self.weight.new_empty(weight.local_shape(ranks)))
            # The one of the two that is not sharded meets only this rank's tokens, so Megatron must sum its gradient.
            matrix.sequence_parallel = self.sequence_parallel and weight.split is None
            self.register_parameter(name, matrix)

    def lora_down(self, x: Tensor) -> Tensor:
        return linear(x, self.lora_A)

    def lora_up(self) -> Tensor:
        """The scaled matrix from `lora_down`'s result to the linear's outputs: a block for each adapted part."""
        assert self.lora_scale is not None
        scaled = self.lora_B * self.lora_scale
        if len(self._blocks) == 1:
            return scaled
        adapted = iter(scaled.split([rows for rows, is_adapted in self._blocks if is_adapted]))
        return torch.block_diag(
            *(next(adapted) if is_adapted else scaled.new_empty(rows, 0) for rows, is_adapted in self._blocks)
        )

    def prepare_decoding(self) -> None:
        """Call it after the adapter has changed. The matrix keeps its address, since CUDA graphs read it."""
        up = self.lora_up().detach()
        self._decoding_B = up if self._decoding_B is None else self._decoding_B.copy_(up)

    def add_lora_in_place(self, x: Tensor, output: Tensor) -> Tensor:
        """For decoding. The adapter is not merged into the weight, as bf16 would round much of it away."""
        if self.lora_scale is None:
            return output
        assert self._decoding_B is not None
        return output.addmm_(self.lora_down(x), self._decoding_B.T)
