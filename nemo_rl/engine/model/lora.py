"""LoRA on a linear that stacks several of Hugging Face's, such as the query, key and value projections."""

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

    def add_lora(self, down: Weight, up: Weight, scale: float) -> None:
        ranks = self.tp_group.size()
        self.lora_scale = scale
        self._block_rows = [rows // (ranks if up.split == 0 else 1) for rows, _ in up.shapes().values()]
        for name, weight in (("lora_A", down), ("lora_B", up)):
            matrix: Any = nn.Parameter(self.weight.new_empty(weight.local_shape(ranks)))
            # The one of the two that is not sharded meets only this rank's tokens, so Megatron must sum its gradient.
            matrix.sequence_parallel = self.sequence_parallel and weight.split is None
            self.register_parameter(name, matrix)

    def lora_down(self, x: Tensor) -> Tensor:
        return linear(x, self.lora_A)

    def lora_up(self, low_rank: Tensor, output: Tensor) -> Tensor:
        """`output` with the adapter's term added."""
        assert self.lora_scale is not None
        return torch.addmm(output, low_rank, self._block_diagonal_B().T, alpha=self.lora_scale)

    def _block_diagonal_B(self) -> Tensor:
        return torch.block_diag(*self.lora_B.split(self._block_rows)) if len(self._block_rows) > 1 else self.lora_B

    def prepare_decoding(self) -> None:
        """Call it after the adapter has changed. The matrix keeps its address, since CUDA graphs read it."""
        up = self._block_diagonal_B().detach()
        self._decoding_B = up if self._decoding_B is None else self._decoding_B.copy_(up)

    def add_lora_in_place(self, x: Tensor, output: Tensor) -> Tensor:
        """For decoding. The adapter is not merged into the weight, as bf16 would round much of it away."""
        if self.lora_scale is None:
            return output
        assert self._decoding_B is not None
        return output.addmm_(self.lora_down(x), self._decoding_B.T, alpha=self.lora_scale)
