"""The child processes of a run: how they start, and making sure that none outlives it."""

import ctypes
import multiprocessing
import signal
from collections.abc import Collection
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1


def fork_by_default() -> None:
    """From Python 3.14 on, `multiprocessing` starts its processes from a server.

    Those would run a user's training script again, and cannot be given a reward's local functions.
    """
    if multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_start_method("fork", force=True)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def descendants() -> list[Any]:
    import psutil

    return psutil.Process().children(recursive=True)


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Kill processes such as the sandboxes of a reward function. `spared` lists the ids of those to leave alone."""
    import psutil

    for process in descendants():
        with suppress(psutil.Error):
            if process.pid not in spared:
                process.kill()
