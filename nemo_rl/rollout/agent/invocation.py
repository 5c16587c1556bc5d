"""One call of a user's tool or environment, on a thread of its own and with a time limit."""

import ctypes
import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from nemo_rl.rollout.rewards.deadline import Late, start


class Invocation:
    """Making one starts it. The function may be `async`."""

    def __init__(self, function: Callable[[], Any], timeout: float) -> None:
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._awaited: Future[Any] | None = None
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], Any]) -> None:
        with suppress(Late):
            try:
                if inspect.isawaitable(result := function()):
                    self._awaited = start(result)
                    if isinstance(result := self._awaited.result(), BaseException):
                        raise result
                outcome: Any = result, None
            except BaseException as error:
                outcome = None, error
            with self._lock:
                self._outcome = outcome

    def result(self) -> Any:
        """Waits for it, and raises what it raised. At the time limit it is interrupted, as far as Python can."""
        self._thread.join(max(0, self._deadline - time.monotonic()))
        with self._lock:
            if self._outcome is None:
                if self._awaited:
                    self._awaited.cancel()
                else:  # which ends a loop at once, and a system call when that returns
                    thread = ctypes.c_ulong(self._thread.ident or 0)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Late))
                raise TimeoutError(f"it took more than {self._timeout:g} seconds")
        value, error = self._outcome
        if error is None:
            return value
        raise error if isinstance(error, Exception) else RuntimeError(f"it raised {type(error).__name__}")
