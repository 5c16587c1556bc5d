"""Megatron's parallel linears, with LoRA and a short path for decoding."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.mcore import gloo
from nemo_rl.mcore.kernels import add_product, affine, product, takes_onednn
from nemo_rl.models.weight import Weight


class Product(torch.autograd.Function):
    """A linear layer whose weight's gradient is added straight into Megatron's fp32 `main_grad`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        return affine(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (x,), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        if for_weight:
            add_product(ctx.weight.main_grad, grad.T, x)
        return affine(grad, ctx.weight.T) if for_x else None, None, grad.sum(0) if for_bias else None


class _Thin(torch.autograd.Function):
    """An adapter's product through oneDNN, which must copy a transposed first operand, so that is the thinner one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        for_weight = product(grad.T, x) if len(weight) < x.shape[1] else product(x.T, grad).T
        return product(grad, weight) if ctx.needs_input_grad[0] else None, for_weight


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
        assert self.scale is not None
        up = self.lora_B
        if len(self._blocks) > 1:
            up = torch.block_diag(*up.split(self._blocks))
        if takes_onednn(self.weight):
            return torch.add(output, _Thin.apply(low, up), alpha=self.scale)
        return torch.addmm(output, low, up.T, alpha=self.scale)

    def _low(self, x: Tensor) -> Tensor:
        return (_Thin.apply if takes_onednn(self.weight) else linear)(x, self.lora_A)

    def _overlaps(self, x: Tensor) -> bool:
        """Whether to train with Megatron's own product, which on a GPU hides its exchanges behind the arithmetic."""
        return not x.is_cpu and self.tp_group.size() > 1

    def _exchange(self, x: Tensor, plain: Any, sequence: Any) -> Tensor:
        if self.tp_group.size() == 1:
            return x
        return (sequence if self.sequence_parallel else plain)(x, group=self.tp_group)


class ColumnLinear(tensor_parallel.ColumnParallelLinear, _Adapted):
    """`plain` is for decoding: no gradient, no sequence parallelism, and a fraction of the host time."""

    def forward(self, x: Tensor, plain: bool) -> Tensor:
        if plain:
            output = affine(x, self.weight, self.bias)
        elif self._overlaps(x):
            output = super().forward(x)[0]
        else:
            output = Product.apply(self._spread(x), self.weight, self.bias)
        if self.scale is None:
            return output
        low = self._low(x)
        return self._add_adapter(output, low if plain else self._spread(low))

    def _spread(self, x: Tensor) -> Tensor:
        t = tensor_parallel
        return self._exchange(x, t.copy_to_tensor_model_parallel_region, t.gather_from_sequence_parallel_region)


class RowLinear(tensor_parallel.RowParallelLinear, _Adapted):
    def forward(self, x: Tensor, plain: bool) -> Tensor:
        if plain:
            # The ranks' outputs are summed, so one of them adds the bias, and each its share of the adapter.
            output = affine(x, self.weight, None if self.tp_group.rank() else self.bias)
            if self.scale is not None:
                output = self._add_adapter(output, self._low(x))
            if self.tp_group.size() > 1:
                gloo.all_reduce(output, group=self.tp_group)
            return output
        if self._overlaps(x):
            output = super().forward(x)[0]
        else:
            output = self._sum(Product.apply(x, self.weight, None))
            output = output if self.bias is None else output + self.bias
        return output if self.scale is None else self._add_adapter(output, self._sum(self._low(x)))

    def _sum(self, x: Tensor) -> Tensor:
        t = tensor_parallel
        return self._exchange(
            x, t.reduce_from_tensor_model_parallel_region, t.reduce_scatter_to_sequence_parallel_region
        )
