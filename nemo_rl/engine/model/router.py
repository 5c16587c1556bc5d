"""Choosing each token's experts, in fp32. Shapes: T tokens; E experts; K of them for each token."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.engine.model.forward_context import Routing
from nemo_rl.engine.model.linear import new_parameter
from nemo_rl.models.architecture import Experts


class Router(nn.Module):
    """A layer's statistics are [E + 3]: the tokens that each expert got; then the tokens that were replayed, those of
    them for which the router would have chosen otherwise, and the balancing loss.
    """

    def __init__(self, shape: Experts, hidden: int, number: int, sequence_parallel: bool) -> None:
        super().__init__()
        self._shape, self._number = shape, number
        self.weight = new_parameter(shape.count, hidden, sequence_parallel=sequence_parallel)
        self.bias = new_parameter(shape.count, sequence_parallel=sequence_parallel) if shape.bias else None
        self.correction = new_parameter(shape.count) if shape.sigmoid else None

    def forward(self, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """The experts and their weights, both [T, K]."""
        logits = linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        scores = logits.sigmoid() if self._shape.sigmoid else logits.softmax(1)
        own = chosen = self._choose(scores.detach())
        if routing.replayed is not None:
            chosen = torch.where((replayed := routing.replayed[:, self._number]) >= 0, replayed, own)
        weights = scores.gather(1, chosen)
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if self._shape.normalized else weights
        weights = weights if self._shape.scale == 1 else weights * self._shape.scale
        routing.taken[self._number] = chosen
        if routing.token_counts is not None:
            weights = self._measured(weights, scores, own, chosen, routing)
        return chosen, weights

    def _choose(self, scores: Tensor) -> Tensor:
        shape = self._shape
        scores = scores if self.correction is None else scores + self.correction
        if shape.kept_groups < shape.groups:  # a group counts as the sum of its two best
            by_group = scores.unflatten(1, (shape.groups, -1))
            best = by_group.topk(2).values.sum(2).topk(shape.kept_groups).indices
            mask = torch.full_like(by_group[:, :, 0], -torch.inf).scatter_(1, best, 0)
            scores = (by_group + mask[:, :, None]).flatten(1)
        return scores.topk(shape.per_token).indices

    def _measured(self, weights: Tensor, scores: Tensor, own: Tensor, chosen: Tensor, routing: Routing) -> Tensor:
        counts: Any = routing.token_counts
        is_chosen = torch.zeros_like(scores).scatter_(1, chosen, 1)
        replayed = differing = loss = counts.new_zeros(())
        if routing.replayed is not None:
            replayed = counts @ (routing.replayed[:, self._number, 0] >= 0).float()
            differing = counts @ (1 - is_chosen.gather(1, own).amin(1))
        if routing.balancing is not None:
            loss = counts @ (scores / scores.sum(1, keepdim=True)) @ routing.balancing[self._number]
        routing.statistics[self._number] = torch.cat(
            [counts @ is_chosen, torch.stack([replayed, differing, loss.detach()])]
        )
        return _WithLoss.apply(weights, loss) if loss.requires_grad else weights


class _WithLoss(torch.autograd.Function):
    """Adds `loss` to whatever is differentiated through `x`, which on an early stage is no loss of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())
