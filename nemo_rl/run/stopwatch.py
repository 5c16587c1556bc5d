"""Time spent in each phase of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """A phase inside another counts for the inner one alone. On a GPU only `read` waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._events = device.type == "cuda"
        self._open: list[str | None] = [None]
        self._marks: list[tuple[Any, str | None]] = []

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._open.append(phase)
        self._mark()
        try:
            yield
        finally:
            self._open.pop()
        self._mark()

    def _mark(self) -> None:
        now: Any = time.perf_counter()
        if self._events:
            now = torch.cuda.Event(enable_timing=True)
            now.record()
        self._marks.append((now, self._open[-1]))

    def read(self) -> dict[str, float]:
        """Seconds in each phase since the last reading."""
        marks, self._marks = self._marks, []
        if self._events and marks:
            marks[-1][0].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (start, phase), (end, _) in zip(marks, marks[1:], strict=False):  # noqa: RUF007
            if phase:
                seconds[f"time/{phase}"] += start.elapsed_time(end) / 1000 if self._events else end - start
        return dict(seconds)
