"""A time limit on a user's function, which keeps the use of its thread, of processes and of alarms."""

import asyncio
import os
import signal
import threading
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import Any

from nemo_rl.errors import UserError, exits
from nemo_rl.processes import descendants, kill_descendants

_GRACE_SECONDS = 10


class Late(BaseException):
    """Not an `Exception`, so that a function which retries on errors cannot swallow it."""


@contextmanager
def deadline(seconds: float, message: str) -> Iterator[None]:
    """Interrupt the block when time is up, and end the process if it is stuck where Python cannot.

    The block stays on the calling thread and SIGALRM stays free, since answer checkers use both.
    """
    done = threading.Event()
    main = threading.current_thread() is threading.main_thread()

    def interrupt(*_: Any) -> None:
        if not done.is_set():
            raise Late

    def watch(caller: int) -> None:
        if done.wait(seconds):
            return
        if main:
            signal.pthread_kill(caller, signal.SIGRTMIN)
        if not done.wait(_GRACE_SECONDS):
            exits[-1](UserError(message))

    if main:
        signal.signal(signal.SIGRTMIN, interrupt)
    threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def leaving_no_process() -> Iterator[None]:
    """If the block fails, the processes that it started are killed."""
    earlier = {process.pid for process in descendants()}
    try:
        yield
    except BaseException:
        kill_descendants(earlier)
        raise


def start(awaitable: Awaitable[Any]) -> Future[Any]:
    """Run it beside this thread. Its result may be an exception, since one such as `SystemExit` would stop the loop."""

    async def outcome() -> Any:
        try:
            return await awaitable
        except (Exception, SystemExit) as error:
            return error

    return asyncio.run_coroutine_threadsafe(outcome(), _loop(os.getpid()))


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the life of the process, since a client that a function keeps is tied to its first loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
