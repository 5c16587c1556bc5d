"""The folder of tokenized data sets: entries appear whole, and the least recently used go when it is too large."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nemo_rl import storage
from nemo_rl.errors import UserError

SIZE_VARIABLE, _USUAL_GIB = "NEMO_RL_CACHE_GIB", "20"
_LOCK = "filling"
_SECONDS_TO_LOCK = 600  # a scratch folder with no lock file is younger than this, or abandoned


def fetch[Entry](key: str, fill: Callable[[Path], None], read: Callable[[Path], Entry]) -> Entry:
    """The entry for `key`. It is filled first if it is missing, or if `read` finds it damaged."""
    home = storage.cache("rows")
    folder = home / key
    _clear_abandoned(home)
    with suppress(OSError, ValueError, KeyError):
        entry = read(folder)
        with suppress(OSError):
            os.utime(folder)
        return entry
    limit = _limit()
    try:
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=home, prefix=".") as scratch, Path(scratch, _LOCK).open("w") as lock:
            with suppress(OSError):  # on a file system with no locks, nothing counts as abandoned
                fcntl.lockf(lock, fcntl.LOCK_EX)
            (staged := Path(scratch, "rows")).mkdir(mode=0o700)
            fill(staged)
            entry = read(staged)
            with suppress(OSError):  # another job has just made the same
                staged.rename(folder)
    except OSError as error:
        raise UserError(f"cannot write the encoded rows to {home}: {error}. Set HF_ASSETS_CACHE.") from error
    _evict(home, folder, limit)
    return entry


def _limit() -> float:
    try:
        return float(os.environ.get(SIZE_VARIABLE, _USUAL_GIB)) * 2**30
    except ValueError:
        raise UserError(f"{SIZE_VARIABLE}={os.environ[SIZE_VARIABLE]} must be a number of GiB") from None


def _clear_abandoned(home: Path) -> None:
    """The kernel drops a lock when its process dies, however that happens."""
    for scratch in home.glob(".*"):
        with suppress(OSError):
            if (scratch / _LOCK).exists():
                with (scratch / _LOCK).open("w") as lock:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            elif time.time() - scratch.stat().st_mtime < _SECONDS_TO_LOCK:
                continue
            shutil.rmtree(scratch)


def _evict(home: Path, newest: Path, limit: float) -> None:
    """A job that is using an entry holds its files open, and so loses nothing."""
    with suppress(OSError):  # another job is doing the same
        total = 0
        for folder in sorted(home.glob("[!.]*"), key=lambda path: (path != newest, -path.stat().st_mtime_ns)):
            total += sum(path.stat().st_size for path in folder.iterdir())
            if total > limit and folder != newest:
                shutil.rmtree(folder)
