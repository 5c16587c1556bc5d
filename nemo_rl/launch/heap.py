"""Keeping the C heap between steps, for a run whose tensors live in it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST = 32 << 20  # of a block that glibc can take from its heap, where its own thresholds end up too


@contextmanager
def kept() -> Iterator[None]:
    """Left alone, glibc gives a step's activations back to the system, and the next step faults each page in again."""
    if platform.libc_ver()[0] != "glibc" or os.environ.get("NEMO_RL_KEEP_HEAP") == "0":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST)
        libc.malloc_trim(0)
