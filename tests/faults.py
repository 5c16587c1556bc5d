"""A reward function that goes wrong, on its third call on rank 1, in the way that $FAULT names."""

import ctypes
import os
import signal

import torch

calls = []


def reward(outputs):
    calls.append(None)
    if len(calls) == 3 and os.environ["RANK"] == os.environ.get("FAULTY_RANK", "1"):
        FAULTS[os.environ.get("FAULT")]()
    return [sum(char in "aeiou" for char in output) for output in outputs]


def hang_in_native_code():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.CDLL(None).sleep(600)


def exhaust_memory_later():
    torch.Tensor.index_copy = lambda *_: torch.empty(1 << 60)


FAULTS = {
    None: lambda: None,
    "raise": lambda: 1 / 0,
    "hang": hang_in_native_code,
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "memory": exhaust_memory_later,
}
