"""A layer's mixture of experts. Every token goes to all the experts that were chosen for it, however uneven that is.

Expert ranks each hold some of the experts, and tensor ranks a slice of each. Shapes: T tokens; K experts for each.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.activations import ACTIVATIONS
from nemo_rl.engine.model.forward_context import ForwardContext
from nemo_rl.engine.model.linear import new_parameter, on_every_rank, summed, used_in_part
from nemo_rl.engine.model.mlp import MLP, glu
from nemo_rl.engine.model.router import Router
from nemo_rl.engine.parallel.topology import Topology
from nemo_rl.models.architecture import Architecture


class MixtureOfExperts(nn.Module):
    def __init__(self, config: Any, architecture: Architecture, topology: Topology, number: int) -> None:
        super().__init__()
        assert architecture.experts
        shape, hidden, sequence = architecture.experts, architecture.hidden, topology.sequence_parallel
        self._topology, self._count = topology, shape.count
        self.router = Router(shape, hidden, number, sequence)
        self.experts = LocalExperts(architecture, topology, config.params_dtype)
        self.shared = MLP(config, architecture, shape.shared_width) if shape.shared_width else None
        self.shared_gate = new_parameter(1, hidden, sequence_parallel=sequence) if shape.shared_gate else None

    def forward(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        tensor, sequence = self._topology.tensor, self._topology.sequence_parallel and not context.decoding
        chosen, weights = self.router(x, context.routing)
        chosen = tensor.all_gather(chosen) if sequence else chosen
        tokens, weights = (on_every_rank(part, tensor.group, sequence) for part in (x, weights))
        if self._topology.expert.size > 1 and context.routing.even:
            output = self._on_all_tokens(tokens, chosen, weights)
        else:
            output = self._dispatched(tokens, chosen, weights)
        output = summed(output, tensor.group, sequence)
        if self.shared:
            shared = self.shared(x, None, context)
            output = output + (shared if self.shared_gate is None else shared * linear(x, self.shared_gate).sigmoid())
        return output if residual is None else residual + output

    def _dispatched(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Sends a copy of each token to the rank of each of its experts."""
        ranks, (experts, order) = self._topology.expert, chosen.flatten().sort(stable=True)
        copies = _permuted(x, order, inverse := _inverse(order))
        if ranks.size == 1:
            return _combined(_permuted(self.experts(copies, experts), inverse, order), weights)
        counts = _ends(experts, self._count).diff(prepend=experts.new_zeros(1, dtype=torch.int32))
        theirs = ranks.all_to_all(counts, *[[self.experts.count] * ranks.size] * 2)
        sent, received = torch.stack([counts, theirs]).view(2, ranks.size, -1).sum(2).tolist()
        # The copies arrive by sender, and each sender's by expert. A grouped matmul needs them all by expert.
        numbers = torch.arange(self._count, device=x.device) % self.experts.count
        local, by_expert = numbers.repeat_interleave(theirs, output_size=sum(received)).sort(stable=True)
        by_sender = _inverse(by_expert)
        output = self.experts(_permuted(ranks.all_to_all(copies, sent, received), by_expert, by_sender), local)
        returned = ranks.all_to_all(_permuted(output, by_sender, by_expert), received, sent)
        return _combined(_permuted(returned, inverse, order), weights)

    def _on_all_tokens(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """For decoding: every rank applies its experts to the tokens of all. No shape depends on the routes."""
        ranks, count = self._topology.expert, self.experts.count
        x, choices = ranks.all_gather(x), ranks.all_gather(torch.stack([chosen.float(), weights], 1))
        local, weights = choices[:, 0].long() - ranks.rank * count, choices[:, 1]
        is_local = (local >= 0) & (local < count)
        experts, order = torch.where(is_local, local, count).flatten().sort(stable=True)
        output = self.experts(x[order // chosen.shape[1]], experts)[_inverse(order)]
        output = _combined(torch.where(is_local.view(-1, 1), output, 0), weights)
        ranks.start_reduce_scatter(output.view(-1))()
        return output.chunk(ranks.size)[ranks.rank]


class LocalExperts(nn.Module):
    """This rank's experts, with the rows of each matrix one expert after another."""

    def __init__(self, a: Architecture, topology: Topology, dtype: torch.dtype) -> None:
        super().__init__()
        assert a.experts
        self.count, width = a.experts.count // topology.expert.size, a.experts.width // topology.tensor.size
        self._activation, self._clamped, self._tensor = ACTIVATIONS[a.activation], a.experts.clamped, topology.tensor
        self.up_weight, self.down_weight = (
            nn.Parameter(torch.empty(self.count * rows, columns, dtype=dtype, device=topology.device))
            for rows, columns in ((2 * width, a.hidden), (a.hidden, width))
        )
        self.up_bias, self.down_bias = (
            new_parameter(self.count * size) if a.experts.bias else None for size in (2 * width, a.hidden)
        )

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """`experts` has each row's, in ascending order. The result for a number beyond the last expert is undefined."""
        ops, ends = kernels.on(x.device), _ends(experts, self.count)

        def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            output = ops.grouped_linear(x, weight.view(self.count, -1, weight.shape[1]), ends)
            if bias is None:
                return output
            return output + ops.take_rows(bias.view(self.count, -1), experts.clamp(max=self.count - 1))

        inner = project(x, self.up_weight, self.up_bias)
        inner = _clamped_glu(inner, *self._clamped) if self._clamped else glu(inner, self._activation)
        # The tensor ranks' outputs are summed, so each adds its part of the bias.
        bias = None if self.down_bias is None else used_in_part(self.down_bias, self._tensor) / self._tensor.size
        return project(inner, self.down_weight, bias)


def _clamped_glu(x: Tensor, slope: float, limit: float) -> Tensor:
    gate, inner = x.chunk(2, 1)
    gate = gate.clamp(max=limit)
    return (inner.clamp(-limit, limit) + 1) * gate * (slope * gate).sigmoid()


def _ends(ascending: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ascending, torch.arange(count, device=ascending.device), right=True, out_int32=True)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _combined(outputs: Tensor, weights: Tensor) -> Tensor:
    """From [T K, hidden] to [T, hidden]."""
    return torch.bmm(weights.to(outputs.dtype)[:, None], outputs.unflatten(0, weights.shape))[:, 0]


def _permuted(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    return _Copies.apply(x, order, inverse)


class _Copies(torch.autograd.Function):
    """Each row of `x` equally often, and then permuted. The backward pass gathers too, so its sums have one order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.times = len(order) // len(x) if len(x) else 1
        return x.index_select(0, order if ctx.times == 1 else order // ctx.times)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad if ctx.times == 1 else grad.unflatten(0, (-1, ctx.times)).sum(1), None, None
