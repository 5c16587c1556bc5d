"""A process group, and the collectives that the engine runs on it besides Megatron's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl.engine.parallel import gloo
from nemo_rl.errors import SharedError, UserError


class Group:
    """The ranks along one axis of the layout."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def last(self) -> bool:
        return self.rank == self.size - 1

    def peer(self, rank: int) -> int:
        """The global rank of a member."""
        return dist.get_global_rank(self.group, rank % self.size)

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """The members' tensors, all of one shape, end to end along their first axis."""
        if self.size == 1:
            return x
        every = x.new_empty(self.size * len(x), *x.shape[1:])
        if x.is_cpu:
            gloo.all_gather(every, x.contiguous(), self.group)
        else:
            dist.all_gather(list(every.chunk(self.size)), x.contiguous(), group=self.group)
        return every

    def start_reduce_scatter(self, whole: torch.Tensor) -> Callable[[], Any]:
        """Sum this rank's part of `whole` over the members, in place. The function waits for that."""
        own = whole.chunk(self.size)[self.rank]
        if not whole.is_cpu:
            transfer = dist.reduce_scatter_tensor(own, whole, group=self.group, async_op=True)
            assert transfer
            return transfer.wait
        gloo.reduce_scatter(own, whole, group=self.group)  # at once, as a CPU has no core to spare
        return lambda: None

    def all_to_all(self, x: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send each member so many rows, and receive so many from each. It has a gradient."""
        return _AllToAll.apply(x, sent, received, self.group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.back, output = (received, sent, group), x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(output, x.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.back), None, None, None


class HostGroup(Group):
    """A group over gloo, for data in host memory. It is the engine's side of the `Ranks` contract."""

    def barrier(self) -> None:
        self.gather(None)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. Each is padded to the size of the largest, so per-token data goes by `share_arrays`."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def to_first(self, value: Any) -> list[Any]:
        """Every rank's value on the first rank, and nothing on the others."""
        if self.size == 1:
            return [value]
        values = [None] * self.size if self.first else None
        dist.gather_object(value, values, self.peer(0), self.group)
        return values or []

    def from_first[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` on the first rank alone, and give every rank its result."""
        outcome = [function() if self.first else None]
        if self.size > 1:
            dist.broadcast_object_list(outcome, src=self.peer(0), group=self.group)
        return outcome[0]  # type: ignore[return-value]

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        failure = None
        try:
            own: Any = {n: function(items[n]) for n in range(self.rank, len(items), self.size)}
        except UserError as error:
            own, failure = str(error), error
        results: dict[int, Result] = {}
        for theirs in self.gather(own):
            if isinstance(theirs, str):
                raise SharedError(theirs) from failure
            results |= theirs
        return [results[index] for index in range(len(items))]

    def share_arrays(self, own: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Each rank that has any broadcasts them as one flat tensor, of which the results are views."""
        if self.size == 1:
            return dict(own)
        flat: Any = np.concatenate(list(own.values())) if own else None
        index = np.array([(key, len(values)) for key, values in own.items()], np.int64)
        senders = self.gather(None if flat is None else (len(own), len(flat), flat.dtype.str))
        received, pending = [], list[Any]()
        for rank, sizes in enumerate(senders):
            if sizes:
                count, length, dtype = sizes
                arrays = (
                    (index, flat) if rank == self.rank else (np.empty((count, 2), np.int64), np.empty(length, dtype))
                )
                received.append(arrays)
                pending += [
                    dist.broadcast(torch.from_numpy(x), self.peer(rank), self.group, True) for x in arrays if x.size
                ]
        for broadcast in pending:
            broadcast.wait()
        shared: dict[int, np.ndarray] = {}
        for keys_and_lengths, values in received:
            keys, lengths = keys_and_lengths.T
            shared.update(zip(keys.tolist(), np.split(values, np.cumsum(lengths)[:-1]), strict=True))
        return shared
