"""Collectives between CPU ranks, as point-to-point sends. Each takes the arguments of PyTorch's own.

Gloo's own wait for a worker thread, which has no core while every rank computes. Its gather and its reduce-scatter also
copy the whole buffer, and the latter sends twice what it needs.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_PIECE = 1 << 20  # elements that are received before they are added up
_SUM = dist.ReduceOp.SUM


def all_reduce(tensor: Tensor, op: Any = _SUM, group: Any = None, async_op: bool = False) -> Any:
    """Takes any device's tensor. Among more than two ranks, a ring sends less of a large one."""
    direct = tensor.is_cpu and tensor.is_contiguous() and group is not None and op == _SUM and not async_op
    if not direct or (group.size() > 2 and tensor.numel() > _PIECE // group.size()):
        return dist.all_reduce(tensor, op, group, async_op)
    return _add_up(tensor.view(-1), [tensor.view(-1)] * group.size(), group)


def reduce_scatter(output: Tensor, whole: Tensor, op: Any = _SUM, group: Any = None, async_op: bool = False) -> None:
    assert op == _SUM and not async_op
    _add_up(output.view(-1), whole.view(group.size(), -1).unbind(), group)


@torch.no_grad()
def all_gather(whole: Tensor, own: Tensor, group: Any = None, async_op: bool = False) -> None:
    assert not async_op
    parts = whole.view(group.size(), -1).unbind()
    _send_and_receive([parts[group.rank()].copy_(own.view(-1))] * group.size(), parts, group)


@torch.no_grad()
def _add_up(total: Tensor, outgoing: Sequence[Tensor], group: Any) -> None:
    """Sums what each rank has for this one, in the order of the ranks, so that equal terms give equal sums."""
    if group.size() == 1:
        total.copy_(outgoing[0])
        return
    buffers = total.new_empty(group.size(), min(len(total), _PIECE))
    for start in range(0, len(total), _PIECE):
        sent = [tensor[start : start + _PIECE] for tensor in outgoing]
        terms = list(buffers[:, : len(sent[0])])
        _send_and_receive(sent, terms, group)
        terms[group.rank()] = sent[group.rank()]
        torch.add(reduce(torch.add, terms[:-1]), terms[-1], out=total[start : start + _PIECE])


def _send_and_receive(sent: Sequence[Tensor], received: Sequence[Tensor], group: Any) -> None:
    others = [rank for rank in range(group.size()) if rank != group.rank()]
    requests = [group.recv([received[rank]], rank, 0) for rank in others]
    for request in requests + [group.send([sent[rank]], rank, 0) for rank in others]:
        request.wait()
