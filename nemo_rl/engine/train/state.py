"""A rank's weights and optimizer state, as slices of named tensors."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nemo_rl.engine.model.stage import Stage
from nemo_rl.engine.train.optimizer import Optimizer
from nemo_rl.models.parameters import is_head_state
from nemo_rl.models.weight import TensorSlice, Weight


class State:
    """Names are `weight/`, `exp_avg/` or `exp_avg_sq/`, then the tensor's name in Hugging Face form."""

    def __init__(self, stage: Stage, optimizer: Optimizer) -> None:
        self._stage, self._optimizer, self._topology = stage, optimizer, stage.topology

    def slices(self, weight: Weight, flat: Tensor, first: int = 0, prefix: str = "") -> Iterator[TensorSlice]:
        ranks = self._topology.tensor
        for piece in weight.slices(flat.detach().view(-1), first, ranks.rank, ranks.size):
            yield piece._replace(name=prefix + piece.name)

    @torch.no_grad()
    def begin(self, fill: Callable[[TensorSlice], None], padding: bool = True) -> None:
        """Load the starting values. The masters are read as stored, never through a rounding to bf16."""
        frozen = [(weight, p, 0) for _, p, weight in self._stage.weights() if not p.requires_grad]
        trained = [(shard.weight, shard.master, shard.first) for shard in self._optimizer.shards]
        for weight, tensor, first in frozen + trained:
            if weight.padded and padding:
                tensor.detach().zero_()
            for piece in self.slices(weight, tensor, first):
                fill(piece)
        self._optimizer.publish()

    def owned(self) -> Iterator[TensorSlice]:
        """What this rank writes to a checkpoint. Over all ranks, each element that training changes comes once."""
        return self._changing(writing=True)

    @torch.no_grad()
    def restore(self, fill: Callable[[TensorSlice], None], updates: int) -> None:
        for piece in self._changing(writing=False):
            fill(piece)
        self._optimizer.set_updates(updates)
        self._optimizer.publish()

    def _changing(self, writing: bool) -> Iterator[TensorSlice]:
        for shard in self._optimizer.shards:
            if shard.unique or not writing:
                for kind, tensor in {"weight": shard.master, **shard.moments}.items():
                    yield from self.slices(shard.weight, tensor, shard.first, f"{kind}/")
        replicas = self._topology.copies
        for name, parameter, weight in self._stage.weights():
            if not is_head_state(name):
                continue
            if not writing:
                yield from self.slices(weight, parameter, 0, "weight/")
            elif weight.split is not None or self._topology.tensor.first:
                first, end = (parameter.numel() * rank // replicas.size for rank in (replicas.rank, replicas.rank + 1))
                yield from self.slices(weight, parameter.detach().view(-1)[first:end], first, "weight/")
