"""Megatron's tensor-parallel linears, with LoRA and a short path for decoding.

`decoding` means no gradient and no sequence parallelism, and takes a fraction of the host's time.
"""

from typing import Any, Self

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl.engine import kernels
from nemo_rl.engine.model.lora import WithLoRA
from nemo_rl.engine.parallel import gloo


class MainGradLinear(torch.autograd.Function):
    """A linear layer whose weight's gradient is accumulated directly in Megatron's fp32 `main_grad`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        return kernels.on(x.device).linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (x,), (for_x, for_weight, for_bias), ops = ctx.saved_tensors, ctx.needs_input_grad, kernels.on(grad.device)
        if for_weight:
            ops.add_matmul(ctx.weight.main_grad, grad.T, x)
        return ops.linear(grad, ctx.weight.T) if for_x else None, None, grad.sum(0) if for_bias else None


def _use_megatrons_matmul(layer: WithLoRA, x: Tensor) -> bool:
    """It is better only where it can overlap the all-reduce with the matmul of the weight's gradient."""
    return layer.tp_group.size() > 1 and kernels.on(x.device).overlaps_all_reduce


class ColumnLinear(tensor_parallel.ColumnParallelLinear, WithLoRA):
    @classmethod
    def of(cls, config: Any, inputs: int, outputs: int, bias: bool) -> Self:
        return cls(inputs, outputs, config=config, init_method=None, bias=bias)

    def forward(self, x: Tensor, decoding: bool) -> Tensor:
        if decoding:
            return self.add_lora_in_place(x, kernels.on(x.device).linear(x, self.weight, self.bias))
        if _use_megatrons_matmul(self, x):
            output = super().forward(x)[0]
        else:
            output = MainGradLinear.apply(self._on_every_rank(x), self.weight, self.bias)
        return output if self.lora_scale is None else self.lora_up(self._on_every_rank(self.lora_down(x)), output)

    def _on_every_rank(self, x: Tensor) -> Tensor:
        if self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp_group)
        if self.tp_group.size() > 1:
            return tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.tp_group)
        return x


class RowLinear(tensor_parallel.RowParallelLinear, WithLoRA):
    @classmethod
    def of(cls, config: Any, inputs: int, outputs: int, bias: bool) -> Self:
        return cls(
            inputs, outputs, config=config, init_method=None, bias=bias, input_is_parallel=True, skip_bias_add=False
        )

    def forward(self, x: Tensor, residual: Tensor, decoding: bool) -> Tensor:
        """The output plus `residual`, which decoding overwrites."""
        if decoding:
            return self._decode(x, residual)
        if _use_megatrons_matmul(self, x):
            output = super().forward(x)[0]
        else:
            output = self._summed(MainGradLinear.apply(x, self.weight, None))
            output = output if self.bias is None else output + self.bias
        return residual + (output if self.lora_scale is None else self.lora_up(self._summed(self.lora_down(x)), output))

    def _decode(self, x: Tensor, residual: Tensor) -> Tensor:
        """The ranks' outputs are summed, so only the first adds the residual and the bias."""
        if self.tp_group.rank():
            output = kernels.on(x.device).linear(x, self.weight)
        else:
            output = kernels.on(x.device).add_linear(residual, x, self.weight)
            output = output if self.bias is None else output.add_(self.bias)
        self.add_lora_in_place(x, output)
        if self.tp_group.size() > 1:
            gloo.all_reduce(output, group=self.tp_group)
        return output

    def _summed(self, x: Tensor) -> Tensor:
        if self.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(x, group=self.tp_group)
        if self.tp_group.size() > 1:
            return tensor_parallel.reduce_from_tensor_model_parallel_region(x, group=self.tp_group)
        return x
