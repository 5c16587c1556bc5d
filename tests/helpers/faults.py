"""A reward function that goes wrong in the way that $FAULT names: by default on its third call on rank 1."""

import ctypes
import os
import resource
import signal

import torch

calls = []


def reward(outputs):
    calls.append(None)
    if len(calls) == int(os.environ.get("FAULTY_CALL", "3")) and os.environ["RANK"] == os.environ.get(
        "FAULTY_RANK", "1"
    ):
        FAULTS[os.environ.get("FAULT")]()
    return [sum(char in "aeiou" for char in output) for output in outputs]


def hang_in_native_code():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.CDLL(None).sleep(600)


def exhaust_memory_later():
    torch.Tensor.index_copy = lambda *_: torch.empty(1 << 60)


def fill_the_disk():
    """No file of this rank can grow beyond the size of a log."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))


FAULTS = {
    "fill": fill_the_disk,
    None: lambda: None,
    "raise": lambda: 1 / 0,
    "hang": hang_in_native_code,
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "memory": exhaust_memory_later,
}
