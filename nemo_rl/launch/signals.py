"""Requests to stop. A handler only takes note; the ranks agree on it when the step ends."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

REQUEUE = 75  # EX_TEMPFAIL

# `scancel` and `docker stop` send SIGTERM, so that must not bring the job back. Slurm itself
# requeues a job that it preempts.
EXIT_CODES = {"SIGUSR1": REQUEUE, "trainer.max_time": REQUEUE, "SIGINT": 130, "SIGTERM": 143}
SIGNALS = (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM)

received: set[str] = set()
training = threading.Event()  # before it is set there is nothing to save


def _note(number: int, _: Any) -> None:
    name = signal.Signals(number).name
    if name == "SIGINT" and (name in received or not training.is_set()):
        os._exit(EXIT_CODES[name])
    if name == "SIGINT" and os.environ.get("RANK") == "0":
        os.write(sys.stderr.fileno(), b"\nSaving when this step ends. Press Ctrl-C again to quit now.\n")
    received.add(name)


_forking = threading.local()


def _before_fork() -> None:
    """Held back until the child has its own handlers, or a signal that follows the fork at once would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A reward function's process must die when it is terminated, and live through a request to save."""
    for number in SIGNALS:
        if signal.getsignal(number) is _note:
            signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def listen() -> dict[int, Any]:
    """Returns the handlers that were there."""
    main = threading.current_thread() is threading.main_thread()
    return {number: signal.signal(number, _note) for number in SIGNALS if main}


@contextmanager
def obeying() -> Iterator[None]:
    """For work with nothing to save: a signal ends it at once."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def listening() -> Iterator[None]:
    before = listen()
    try:
        yield
    finally:
        received.clear()
        training.clear()
        for number, handler in before.items():
            signal.signal(number, handler)
