"""Making sure that no child process outlives the run."""

import ctypes
import signal
from collections.abc import Collection
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1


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
