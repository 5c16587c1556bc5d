"""Errors that the user can mend, and how any error is shown."""

import errno
import os
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from nemo_rl.processes import kill_descendants

MEMORY_ADVICE = (
    "To need less memory: lower batch.max_tokens or generation.max_cache_tokens; set model.recompute=true or "
    "model.offload_reference=true; or raise parallel.tensor or parallel.pipeline. A new run can also use LoRA."
)
_SECRET_VARIABLES = ("JUDGE_API_KEY", "HF_TOKEN", "WANDB_API_KEY", "OPENAI_API_KEY")


class UserError(Exception):
    """A fault in the settings, data or environment. The message names the cause and the fix."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redacted(message))


class SharedError(UserError):
    """One that every rank raises at the same point, so that they can still save together."""


class OutOfMemory(SharedError):
    """An update that does not fit with any micro-batches. It has changed no weight."""


def redacted(text: str) -> str:
    """Without the credentials and queries of URLs, and without the keys that are in the environment."""
    text = re.sub(r"(https?://[^\s?'\"]*)\?[^\s'\"]+", r"\1?***", re.sub(r"(?<=://)\S*@", "***@", text))
    for secret in (os.environ.get(name, "").strip() for name in _SECRET_VARIABLES):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text


def disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def out_of_memory(error: BaseException) -> bool:
    """PyTorch raises OutOfMemoryError on a GPU, and a plain RuntimeError on a CPU."""
    return type(error).__name__.endswith("MemoryError") or "can't allocate memory" in str(error)


def explain(error: BaseException) -> str:
    """The text to show for an error: a traceback only where the cause is not known."""
    if isinstance(error, UserError):
        return str(error)
    if out_of_memory(error):
        return f"out of memory: {str(error).splitlines()[0] if str(error) else 'host'}\n{MEMORY_ADVICE}"
    if disk_full(error):
        return f"the disk is full: {error}. Free some space, and the same command resumes from the last checkpoint."
    return redacted("".join(traceback.format_exception(error)).rstrip())


def record_failure(cause: str) -> None:
    for recorder in recorders:
        with suppress(Exception):  # the cause itself matters more
            recorder(cause)


def _exit_alone(error: BaseException) -> NoReturn:
    print(f"error: {explain(error)}", file=sys.stderr, flush=True)
    record_failure(explain(error))
    kill_descendants()
    os._exit(1)


# The last one ends the run from any thread. While several ranks are up, it is one that ends them all.
exits: list[Callable[[BaseException], NoReturn]] = [_exit_alone]
# Each is told why the run ends, from any thread.
recorders: list[Callable[[str], None]] = []
