"""Trying an update again with less memory, where the ranks can agree that one of them ran out.

Data-parallel replicas do not communicate until they reduce their gradients, so they can agree just before the first
bucket. A rank that shares a model with others cannot: they wait for it in a collective.
"""

from collections.abc import Callable
from dataclasses import replace

from nemo_rl import console
from nemo_rl.engine.parallel.topology import Topology
from nemo_rl.errors import OutOfMemory, out_of_memory
from nemo_rl.models.spec import MemoryChoice

_FEWEST_TOKENS = 256


class _RanOutElsewhere(Exception):
    pass


class MemoryGuard:
    def __init__(self, topology: Topology) -> None:
        self._world = topology.world
        self._can_agree = topology.data.size == topology.world.size and topology.expert.size == 1
        self._has_agreed = False

    def before_reduction(self) -> None:
        self._has_agreed = True
        if self._can_agree and any(self._world.gather(False)):
            raise _RanOutElsewhere

    def attempt[Result](self, forward_and_backward: Callable[[], Result]) -> Result | None:
        """None, on all ranks, if any ran out of memory."""
        self._has_agreed = False
        try:
            return forward_and_backward()
        except _RanOutElsewhere:
            return None
        except Exception as error:
            if not (self._can_agree and out_of_memory(error)) or self._has_agreed:
                raise
        self._world.gather(True)
        return None


def leaner(choice: MemoryChoice, longest: int, layers: int) -> MemoryChoice:
    """What to try next, for an update whose longest episode has so many tokens."""
    if choice.max_tokens > max(longest, _FEWEST_TOKENS):
        lean = replace(choice, max_tokens=choice.max_tokens // 2)
    elif choice.recomputed_layers < layers:
        lean = replace(choice, recomputed_layers=layers)
    else:
        raise OutOfMemory(
            f"out of memory on an episode of {longest:,} tokens, even with {choice}. Raise parallel.tensor or "
            "parallel.pipeline, or set model.offload_reference=true, and the same command resumes. A new run can also "
            "lower data.max_length, or use LoRA."
        )
    console.say(f"warning: a micro-batch ran out of memory. Nothing is lost, and the run goes on with {lean}.")
    return lean
