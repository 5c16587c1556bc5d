"""Megatron's parallel linears, with LoRA and a short path for decoding."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.mcore.kernels import affine
from nemo_rl.models.weight import Weight


class _Adapted(nn.Module):
    """LoRA on a linear that stacks several of Hugging Face's: `lora_A` and `lora_B` stack their pairs."""

    weight: Tensor
    bias: Tensor | None
    lora_A: Tensor
    lora_B: Tensor
    tp_group: Any
    sequence_parallel: bool
    scale: float | None = None

    def adapt(self, down: Weight, up: Weight, scale: float) -> None:
        ranks = self.tp_group.size()
        self.scale = scale
        self._blocks = [rows // (ranks if up.split == 0 else 1) for rows, _ in up.shapes().values()]
        for name, weight in (("lora_A", down), ("lora_B", up)):
            matrix: Any = nn.Parameter(self.weight.new_empty(weight.local_shape(ranks)))
            # The whole one of the two meets only this rank's tokens, so Megatron must sum its gradient.
            matrix.sequence_parallel = self.sequence_parallel and weight.split is None
            self.register_parameter(name, matrix)

    def _add_adapter(self, output: Tensor, low: Tensor) -> Tensor:
        up = self.lora_B
        if len(self._blocks) > 1:
            up = torch.block_diag(*up.split(self._blocks))
        return torch.addmm(output, low, up.T, alpha=self.scale or 0)


class ColumnLinear(tensor_parallel.ColumnParallelLinear, _Adapted):
    """`plain` is for decoding: no gradient, no sequence parallelism, and a fraction of the host time."""

    def forward(self, x: Tensor, plain: bool) -> Tensor:
        output = affine(x, self.weight, self.bias) if plain else super().forward(x)[0]
        if self.scale is None:
            return output
        low = linear(x, self.lora_A)
        if not plain and self.sequence_parallel:
            low = tensor_parallel.gather_from_sequence_parallel_region(low, group=self.tp_group)
        elif not plain:
            low = tensor_parallel.copy_to_tensor_model_parallel_region(low, group=self.tp_group)
        return self._add_adapter(output, low)


class RowLinear(tensor_parallel.RowParallelLinear, _Adapted):
    def forward(self, x: Tensor, plain: bool) -> Tensor:
        if plain:
            # The ranks' outputs are summed, so one of them adds the bias, and each its share of the adapter.
            output = affine(x, self.weight, None if self.tp_group.rank() else self.bias)
            if self.scale is not None:
                output = self._add_adapter(output, linear(x, self.lora_A))
            if self.tp_group.size() > 1:
                torch.distributed.all_reduce(output, group=self.tp_group)
            return output
        output = super().forward(x)[0]
        if self.scale is None:
            return output
        reduce = (
            tensor_parallel.reduce_scatter_to_sequence_parallel_region
            if self.sequence_parallel
            else tensor_parallel.reduce_from_tensor_model_parallel_region
        )
        return self._add_adapter(output, reduce(linear(x, self.lora_A), group=self.tp_group))
