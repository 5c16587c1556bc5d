"""The contract of a sampler: requests go in, and completions come out as they finish."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor


class FinalStates(NamedTuple):
    """N final hidden states, and the layers that can be applied to them."""

    hidden: Tensor  # [N, H]
    logits: Callable[[Tensor], Tensor]  # the output layer, from [N, H] to [N, V] in fp32
    head: Callable[[str], Tensor]  # by name: [N, 1], a vocabulary head's [N, V], or a tied head's direction [N, H]


Steer = Callable[[FinalStates], Tensor]
"""Gives the logits to sample from."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    eos: frozenset[int] = frozenset()
    stop: Callable[[list[int]], bool] | None = None  # whether a completion's newest token ends it
    max_cache_tokens: int | None = None
    steer: Steer | None = None


@dataclass(frozen=True, eq=False)
class Request:
    """Its completion depends on the weights, the prompt and the seed, and never on the other requests."""

    prompt: np.ndarray
    seed: int  # of 64 bits, signed


def random_seeds(key: Sequence[int], count: int) -> list[int]:
    """Seeds for requests. The first ones do not depend on `count`."""
    return np.random.default_rng(key).integers(-(2**63), 2**63, count).tolist()


Finish = Literal["eos", "stop", "length"]


@dataclass(frozen=True)
class Completion:
    tokens: np.ndarray
    logprobs: np.ndarray  # the sampler's own, at the temperature and before top-k and top-p
    finish: Finish


class Sampler(Protocol):
    """Serves one data-parallel replica, all of whose ranks call it with the same requests."""

    def run(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[Request, Completion]]:
        """Equal prompts are read once."""
