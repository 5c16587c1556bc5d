"""The experts that each token went to while it was decoded, for training to replay."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
import xxhash
from torch import Tensor

from nemo_rl.engine.generate.generation import Generation
from nemo_rl.engine.model.stage import Stage
from nemo_rl.models.budgets import BLOCK_TOKENS


def route_key(tokens: np.ndarray) -> int:
    """Training finds an episode's routes by its tokens."""
    return xxhash.xxh3_128_intdigest(np.ascontiguousarray(tokens, np.int32).data)


def as_columns(taken: Mapping[int, Tensor]) -> tuple[slice, Tensor]:
    """The layers that a pass went through, and their routes as [tokens, layers, experts a token]."""
    return slice(min(taken), max(taken) + 1), torch.stack(list(taken.values()), 1).short()


class RouteLog:
    """It is paged like the KV cache, so the rows of a group share their prompt's routes too."""

    def __init__(self, stage: Stage, blocks: int) -> None:
        assert stage.architecture.experts
        shape = (blocks + 1) * BLOCK_TOKENS, len(stage.expert_layers), stage.architecture.experts.per_token
        self.routes, self._kernels = torch.empty(shape, dtype=torch.int16, device=stage.topology.device), stage.kernels
        self._finished: dict[int, tuple[int, Callable[[], Tensor]]] = {}

    def keep(self, row: Generation) -> None:
        """Start to copy a finished row's routes to the host. A later turn of its episode takes their place."""
        sequence = row.sequence
        own = self.routes[self._kernels.upload(row.places[: len(sequence) - 1])]
        self._finished[row.request.episode] = route_key(sequence), self._kernels.download(own)

    def kept(self) -> dict[int, np.ndarray]:
        return {key: wait().numpy().copy() for key, wait in self._finished.values()}
