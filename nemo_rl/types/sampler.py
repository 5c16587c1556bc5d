"""The contract of a sampler: requests go in, and completions come out as they finish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor


class FinalStates(NamedTuple):
    """N final hidden states, and the layers that can be applied to them."""

    hidden: Tensor  # [N, H]
    logits: Callable[[Tensor], Tensor]  # the output layer, from [N, H] to [N, V] in fp32
    head: Callable[[str], Tensor]  # by name: [N, 1], a vocabulary head's [N, V], or a tied head's direction [N, H]


type Steer = Callable[[FinalStates], Tensor]
"""Gives the logits to sample from."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int  # of an episode, after its prompt
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    eos: frozenset[int] = frozenset()
    stop: Callable[[list[int]], bool] | None = None  # whether a turn's newest token ends it
    max_cache_tokens: int | None = None
    steer: Steer | None = None
    is_trained: bool = False  # whether the step will train on these episodes


class CacheDemand(NamedTuple):
    """What a KV cache is sized for."""

    rows: int  # that a replica has at once
    longest: int  # the tokens of a row that must fit
    limit: int  # no row has more tokens than this


NO_TOKENS = np.empty(0, np.int32)


@dataclass(frozen=True, eq=False)
class Request:
    """Its completion depends on the weights, its tokens and its seed, and never on the other requests."""

    episode: int  # a later request for the same episode goes on from this one's KV cache
    prompt: np.ndarray
    seed: int  # of 64 bits, signed
    max_new_tokens: int
    continuation: np.ndarray = field(default_factory=lambda: NO_TOKENS)  # what follows the prompt already
    turn_start: int = 0  # where in that the turn in progress began


def random_seeds(key: Sequence[int], count: int) -> list[int]:
    """Seeds for requests. The first ones do not depend on `count`."""
    return np.random.default_rng(key).integers(-(2**63), 2**63, count).tolist()


Finish = Literal["eos", "stop", "length", "turns"]
"""`turns` is for an episode whose last allowed turn made a tool call."""


@dataclass(frozen=True)
class Completion:
    tokens: np.ndarray
    logprobs: np.ndarray  # under the distribution that each was drawn from: after the temperature, top-k and top-p
    finish: Finish


class Sampler(Protocol):
    """Serves one replica, all of whose ranks make the same calls, for as long as the weights stay as they are."""

    passes: int  # the forward passes so far
    idle: bool  # whether the last `advance` found nothing to do, here or for a replica that shares its experts

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""

    def submit(self, request: Request) -> None:
        """Equal prompts are read once."""

    def advance(self) -> list[tuple[int, Completion]]:
        """Do a little of the work. Gives the episodes whose requests that finished."""

    def finish(self) -> None:
        """End a round, once it is not busy. It serves the replicas that share its experts until they end it too."""

    def release(self, episode: int) -> None:
        """No further request will come for it. Until then its KV cache is kept, unless others need the room."""
