"""A rank's weights and optimizer state, as boxes of named tensors."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nemo_rl.mcore.model import Stage
from nemo_rl.mcore.optimizer import Optimizer
from nemo_rl.models.weight import Box, Weight
from nemo_rl.parameters import is_head_state


class State:
    """Names are `weight/`, `exp_avg/` or `exp_avg_sq/`, then the tensor's name in Hugging Face form."""

    def __init__(self, stage: Stage, optimizer: Optimizer) -> None:
        self._stage, self._optimizer, self._topology = stage, optimizer, stage.topology

    def boxes(self, weight: Weight, flat: Tensor, first: int = 0, prefix: str = "") -> Iterator[Box]:
        ranks = self._topology.tensor
        for box in weight.boxes(flat.detach().view(-1), first, ranks.rank, ranks.size):
            yield box._replace(name=prefix + box.name)

    @torch.no_grad()
    def begin(self, fill: Callable[[Box], None], padding: bool = True) -> None:
        """Load the starting values. The masters are read as stored, never through a rounding to bf16."""
        frozen = [(weight, p, 0) for _, p, weight in self._stage.weights() if not p.requires_grad]
        trained = [(shard.weight, shard.master, shard.first) for shard in self._optimizer.shards]
        for weight, tensor, first in frozen + trained:
            if weight.padded and padding:
                tensor.detach().zero_()
            for box in self.boxes(weight, tensor, first):
                fill(box)
        self._optimizer.publish()

    def owned(self) -> Iterator[Box]:
        """What this rank writes to a checkpoint. Over all ranks, each element that training changes comes once."""
        return self._changing(writing=True)

    @torch.no_grad()
    def restore(self, fill: Callable[[Box], None], updates: int) -> None:
        for box in self._changing(writing=False):
            fill(box)
        self._optimizer.set_updates(updates)
        self._optimizer.publish()

    def _changing(self, writing: bool) -> Iterator[Box]:
        for shard in self._optimizer.shards:
            if shard.unique or not writing:
                for kind, tensor in {"weight": shard.master, **self._optimizer.moments(shard)}.items():
                    yield from self.boxes(shard.weight, tensor, shard.first, f"{kind}/")
        replicas = self._topology.data
        for name, parameter, weight in self._stage.weights():
            if not is_head_state(name):
                continue
            if not writing:
                yield from self.boxes(weight, parameter, 0, "weight/")
            elif weight.split is not None or self._topology.tensor.first:
                first, end = (parameter.numel() * rank // replicas.size for rank in (replicas.rank, replicas.rank + 1))
                yield from self.boxes(weight, parameter.detach().view(-1)[first:end], first, "weight/")
