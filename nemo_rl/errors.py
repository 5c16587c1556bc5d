"""Errors that the user can mend, and how any error is shown."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

MEMORY_ADVICE = (
    "To need less memory: lower batch.max_tokens or generation.max_cache_tokens; set "
    "model.recompute=true, model.offload_reference=true, model.lora.rank or model.num_layers_unfrozen; "
    "or raise parallel.tensor or parallel.pipeline."
)


class UserError(Exception):
    """A fault in the settings, data or environment. The message names the cause and the fix."""


def out_of_memory(error: BaseException) -> bool:
    """PyTorch raises OutOfMemoryError on a GPU, and a plain RuntimeError on a CPU."""
    return type(error).__name__.endswith("MemoryError") or "can't allocate memory" in str(error)


def explain(error: BaseException) -> str:
    """The text to show for an error: a traceback only where the cause is not known."""
    if isinstance(error, UserError):
        return str(error)
    if out_of_memory(error):
        return f"out of memory: {str(error).splitlines()[0] if str(error) else 'host'}\n{MEMORY_ADVICE}"
    return "".join(traceback.format_exception(error)).rstrip()


def _exit_alone(error: BaseException) -> NoReturn:
    print(f"error: {explain(error)}", file=sys.stderr, flush=True)
    os._exit(1)


# The last one ends the run from any thread. While several ranks are up, it is one that ends them all.
exits: list[Callable[[BaseException], NoReturn]] = [_exit_alone]
