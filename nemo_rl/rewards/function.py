"""Calling a user's function, and checking what it returns."""

import inspect
import math
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator

from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError, exits
from nemo_rl.settings import locate

Scores = list[float | None]

_GRACE_SECONDS = 10


def _name_or_function(value: Any) -> Any:
    if not (value is None or isinstance(value, str) or callable(value)):
        raise ValueError("should be file.py:name, or a function")
    return value


NamedFunction = Annotated[Any, BeforeValidator(_name_or_function)]


@dataclass(frozen=True)
class Sample:
    row: Row
    output: str
    text: str  # the prompt as the model read it, then the output
    tokens: list[int]

    def __str__(self) -> str:
        return f"the sample with prompt {self.row.prompt!r:.120} and output {self.output!r:.200}"


class Function:
    """A reward, metric or judge function, which is given by keyword the arguments that it accepts."""

    def __init__(self, function: Callable[..., Any], timeout: float, kind: str = "reward") -> None:
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._function, self._timeout = function, timeout
        self._label, self._limit = f"the {kind} function {self.name}", "judge" if kind == "judge" else "reward"
        self._parameters = inspect.signature(function).parameters.values()

    @classmethod
    def named(cls, target: Any, key: str, timeout: float, kind: str) -> Self:
        return cls(locate(target, key) if isinstance(target, str) else target, timeout, kind)

    @property
    def arguments(self) -> set[str]:
        return {"**" if wanted.kind == wanted.VAR_KEYWORD else wanted.name for wanted in self._parameters}

    def score(self, samples: Sequence[Sample], tokenizer: Any, **more: Any) -> dict[str, Scores]:
        return {self.name: self._numbers(self._call(samples, {"tokenizer": tokenizer, **more}), samples)}

    def measure(self, samples: Sequence[Sample], tokenizer: Any) -> dict[str, Scores]:
        """Metrics by name: each a number for every sample, or one for all."""
        result = self._call(samples, {"tokenizer": tokenizer})
        named = result if isinstance(result, Mapping) else {self.name: result}
        return {
            str(name): self._numbers([values] * len(samples) if np.ndim(values) == 0 else values, samples)
            for name, values in named.items()
        }

    def _arguments(self, samples: Sequence[Sample], more: Mapping[str, Any]) -> dict[str, Any]:
        columns = dict.fromkeys(name for sample in samples for name in sample.row.extra)
        offered = {name: [sample.row.extra.get(name) for sample in samples] for name in columns} | {
            "prompts": [sample.row.prompt for sample in samples],
            "outputs": _Texts(sample.output for sample in samples),
            "completions": _Texts(sample.output for sample in samples),
            "samples": _Texts(sample.text for sample in samples),
            "completion_ids": [sample.tokens for sample in samples],
            **more,
        }
        for wanted in self._parameters:
            named = wanted.kind not in (wanted.VAR_POSITIONAL, wanted.VAR_KEYWORD)
            if named and wanted.default is wanted.empty and wanted.name not in offered:
                raise UserError(f"{self._label} takes {wanted.name!r}, but there are only: {', '.join(offered)}")
        if any(wanted.kind == wanted.VAR_KEYWORD for wanted in self._parameters):
            return offered
        return {wanted.name: offered[wanted.name] for wanted in self._parameters if wanted.name in offered}

    def _call(self, samples: Sequence[Sample], more: Mapping[str, Any]) -> Any:
        arguments = self._arguments(samples, more)
        late = f"{self._label} took more than {self._limit}.timeout={self._timeout:g} seconds"
        try:
            with _deadline(self._timeout, f"{late} on {len(samples)} samples, the first being {samples[0]}"):
                return self._function(**arguments)
        except _Late as error:
            raise UserError(f"{late} {_where(error, samples, arguments)}") from None
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{self._label} raised {type(error).__name__}: {error} {_where(error, samples, arguments)}"
            ) from error

    def _numbers(self, values: Any, samples: Sequence[Sample]) -> Scores:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.60}"
            raise UserError(
                f"{self._label} returned {got} for {len(samples)} samples, the first being {samples[0]}. "
                "Return a list with a number, or None, for each."
            )
        for value, sample in zip(values, samples, strict=True):
            if value is not None and not _finite(value):
                raise UserError(f"{self._label} returned {value!r:.60} for {sample}. Return None for no score.")
        return [None if value is None else float(value) for value in values]


def _finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):
        return False


class _Texts(list[str]):
    """A list that knows which item a loop over it has reached, so that a fault can name its sample."""

    reached: int | None = None

    def __iter__(self) -> Iterator[str]:
        for number, text in enumerate(super().__iter__()):
            self.reached = number
            yield text
        self.reached = None


def _where(error: BaseException, samples: Sequence[Sample], arguments: Mapping[str, Any]) -> str:
    """The function's line that failed, and the sample that it was working on. Nothing is run again."""
    lines = [line for line in traceback.extract_tb(error.__traceback__) if line.filename != __file__]
    own = [line for line in lines if line.filename == lines[0].filename]
    place = f"(at {own[-1].filename}:{own[-1].lineno}) " if own else ""
    for texts in arguments.values():
        if isinstance(texts, _Texts) and texts.reached is not None and len(texts) == len(samples):
            return f"{place}on {samples[texts.reached]}"
    return f"{place}on {len(samples)} samples, the first being {samples[0]}"


class _Late(BaseException):
    """Not an `Exception`, so that a function which retries on errors cannot swallow it."""


@contextmanager
def _deadline(seconds: float, message: str) -> Iterator[None]:
    """Interrupt the block when time is up, and end the process if it is stuck where Python cannot.

    The block stays on the calling thread and SIGALRM stays free, since answer checkers use both.
    """
    done = threading.Event()
    main = threading.current_thread() is threading.main_thread()

    def interrupt(*_: Any) -> None:
        if not done.is_set():
            raise _Late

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
