"""Megatron's tensor-parallel linears, with LoRA and a short path for decoding.

`decoding` means no gradient and no sequence parallelism, and takes a fraction of the host's time.
"""

from typing import Any, Self

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_rl.engine import kernels
from nemo_rl.engine.model.lora import WithLoRA
from nemo_rl.engine.parallel import gloo
from nemo_rl.engine.parallel.collectives import Group


def new_parameter(*shape: int, sequence_parallel: bool = False) -> nn.Parameter:
    """The stage moves and fills it. With `sequence_parallel`, Megatron sums its gradient over the tensor ranks."""
    parameter: Any = nn.Parameter(torch.empty(shape, device="cpu"))
    parameter.sequence_parallel = sequence_parallel
    return parameter


def used_in_part(x: Tensor, ranks: Group) -> Tensor:
    """For what all tensor-parallel ranks have, and each uses for its own heads or units: its gradient is summed."""
    return x if ranks.size == 1 else tensor_parallel.copy_to_tensor_model_parallel_region(x, group=ranks.group)


def on_every_rank(x: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    """All tokens, for work that the tensor-parallel ranks divide."""
    if sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(x, group=group)
    return x if group.size() == 1 else tensor_parallel.copy_to_tensor_model_parallel_region(x, group=group)


def summed(x: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    """The sum of the ranks' parts of that work."""
    if sequence_parallel:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(x, group=group)
    return x if group.size() == 1 else tensor_parallel.reduce_from_tensor_model_parallel_region(x, group=group)


class MainGradLinear(torch.autograd.Function):
    """A linear layer whose weight's gradient is accumulated directly in Megatron's fp32 `main_grad`.

    It can add a residual within its matmul, and LoRA's term `low_rank @ up.T` with no copy of its output.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, *lora: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, *lora)
        ctx.weight, ops = weight, kernels.on(x.device)
        if residual is None or bias is not None:
            output = ops.linear(x, weight, bias)
            output = output if residual is None else output.add_(residual)
        else:
            output = ops.linear_plus(residual, x, weight)
        return output.addmm_(lora[0], lora[1].T) if lora else output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, *lora), ops = ctx.saved_tensors, kernels.on(grad.device)
        for_x, for_weight, for_bias, *more = ctx.needs_input_grad
        if for_weight:
            ops.add_matmul(ctx.weight.main_grad, grad.T, x)
        grads = [ops.linear(grad, ctx.weight.T) if for_x else None, None, grad.sum(0) if for_bias else None]
        grads += [grad if more[0] else None] if more else []
        return *grads, *((grad @ lora[1], grad.T @ lora[0]) if lora else ())


def _use_megatrons_matmul(layer: WithLoRA, x: Tensor) -> bool:
    """It is better only where it can overlap the all-reduce with the matmul of the weight's gradient."""
    return layer.tp_group.size() > 1 and layer.weight.requires_grad and kernels.on(x.device).overlaps_all_reduce


class ColumnLinear(tensor_parallel.ColumnParallelLinear, WithLoRA):
    @classmethod
    def of(cls, config: Any, inputs: int, outputs: int, bias: bool) -> Self:
        return cls(inputs, outputs, config=config, init_method=None, bias=bias)

    def forward(self, x: Tensor, decoding: bool) -> Tensor:
        if decoding:
            return self.add_lora_in_place(x, kernels.on(x.device).linear(x, self.weight, self.bias))
        if _use_megatrons_matmul(self, x):
            return super().forward(x)[0]
        ranks = self.tp_group, self.sequence_parallel
        lora = () if self.lora_scale is None else (on_every_rank(self.lora_down(x), *ranks), self.lora_up())
        return MainGradLinear.apply(on_every_rank(x, *ranks), self.weight, self.bias, None, *lora)


class RowLinear(tensor_parallel.RowParallelLinear, WithLoRA):
    @classmethod
    def of(cls, config: Any, inputs: int, outputs: int, bias: bool) -> Self:
        return cls(
            inputs, outputs, config=config, init_method=None, bias=bias, input_is_parallel=True, skip_bias_add=False
        )

    def forward(self, x: Tensor, residual: Tensor | None, decoding: bool) -> Tensor:
        """The output plus any `residual`, which decoding overwrites."""
        if decoding:
            return self._decode(x, residual)
        if self.tp_group.size() == 1:
            lora = () if self.lora_scale is None else (self.lora_down(x), self.lora_up())
            return MainGradLinear.apply(x, self.weight, self.bias, residual, *lora)
        ranks = self.tp_group, self.sequence_parallel
        if _use_megatrons_matmul(self, x):
            output = super().forward(x)[0]
        else:
            output = summed(MainGradLinear.apply(x, self.weight, None), *ranks)
            output = output if self.bias is None else output + self.bias
        if self.lora_scale is not None:
            output = torch.addmm(output, summed(self.lora_down(x), *ranks), self.lora_up().T)
        return output if residual is None else residual + output

    def _decode(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """The ranks' outputs are summed, so only the first adds the residual and the bias."""
        ops, first = kernels.on(x.device), self.tp_group.rank() == 0
        if first and residual is not None:
            output = ops.add_linear(residual, x, self.weight)
        else:
            output = ops.linear(x, self.weight)
        output = output.add_(self.bias) if first and self.bias is not None else output
        self.add_lora_in_place(x, output)
        if self.tp_group.size() > 1:
            gloo.all_reduce(output, group=self.tp_group)
        return output
