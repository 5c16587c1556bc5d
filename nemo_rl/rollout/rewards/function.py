"""Calling a user's function, and checking what it returns."""

import asyncio
import inspect
import math
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from nemo_rl.errors import UserError
from nemo_rl.rollout.rewards import arguments
from nemo_rl.rollout.rewards.arguments import (
    OF_SAMPLES,
    OF_THE_CALL,
    OF_VERL,
    VERL_NAMES,
    Sample,
    Tracked,
    TrainingProgress,
)
from nemo_rl.rollout.rewards.deadline import Late, deadline, start
from nemo_rl.settings import locate

type Scores = list[float | None]

EXTRA = "log_extra/"  # before the name of a part that is a column for tables, and may hold anything


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """From Python 3.14 on, an annotation may name something that is imported only for a type checker."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


class Function:
    """A reward, metric or judge function, which is given by keyword the arguments that it accepts."""

    def __init__(self, function: Callable[..., Any], timeout: float, kind: str = "reward") -> None:
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.function, self.timeout = function, timeout
        self.label, self.group = f"the {kind} function {self.name}", "judge" if kind == "judge" else "reward"
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        parameters = _signature(function).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        self._named, self._required = {x.name for x in named}, [x.name for x in named if x.default is x.empty]
        self._takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters)
        self.takes_one_sample = "solution_str" in self._named  # as verl's `compute_score` does
        self._of_verl = {}
        if self.takes_one_sample or "solution_strs" in self._named:
            self._of_verl = {name if self.takes_one_sample else VERL_NAMES[name]: x for name, x in OF_VERL.items()}

    @classmethod
    def named(cls, target: Any, key: str, timeout: float, kind: str) -> Self:
        return cls(locate(target, key) if isinstance(target, str) else target, timeout, kind)

    @property
    def arguments(self) -> set[str]:
        """The names that it takes, with `**` if it takes any."""
        return (
            self._named | set(arguments.VERL_COLUMNS if self._of_verl else ()) | ({"**"} if self._takes_any else set())
        )

    def check(self, columns: Collection[str], more: Collection[str] = ()) -> None:
        """Refuse it if it needs an argument that rows with these columns cannot give."""
        offered = [*columns, *OF_SAMPLES, *OF_THE_CALL, *more, *self._of_verl]
        if missing := [name for name in self._required if name not in offered]:
            raise UserError(f"{self.label} takes {missing[0]!r}, but there are only: {', '.join(offered)}")
        needs_truth = self._of_verl and any(name.startswith("ground_truth") for name in self._required)
        if needs_truth and not {"reward_model", "ground_truth"} & set(columns):
            raise UserError(f"{self.label} takes a ground truth, but the rows have no reward_model or ground_truth")

    def of_samples(self, samples: Sequence[Sample], more: Collection[str]) -> dict[str, Any]:
        """The arguments that have a value for each sample."""
        columns = dict.fromkeys(name for sample in samples for name in sample.row.extra)
        self.check(columns, more)
        getters = {name: arguments.column(name) for name in columns} | OF_SAMPLES | self._of_verl
        return {name: arguments.values(x, samples) for name, x in getters.items() if self.takes(name)}

    def takes(self, name: str) -> bool:
        """verl gives a function's `**kwargs` no more than its own four."""
        return name in self._named or (self._takes_any and (name in self._of_verl or not self._of_verl))


class Call:
    """One call of a function on some samples. Making it starts an `async` function, and runs any other to its end."""

    def __init__(
        self,
        function: Function,
        samples: Sequence[Sample],
        tokenizer: Any,
        progress: TrainingProgress = TrainingProgress(),  # noqa: B008
        **more: Any,
    ) -> None:
        self._function, self._samples, self._began = function, samples, time.monotonic()
        self._logged: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._lists = function.of_samples(samples, more)
        shared = {"tokenizer": tokenizer, "log_metric": self._log_metric, "log_extra": self._log_extra, **more}
        shared |= {"trainer_state": arguments.trainer_state(progress)} if function.takes("trainer_state") else {}
        shared = {name: value for name, value in shared.items() if function.takes(name)}
        with self._guarded():
            if function.takes_one_sample:
                each = zip(*self._lists.values(), strict=True)
                self._result: Any = [function.function(**dict(zip(self._lists, x, strict=True)) | shared) for x in each]
                self._result = _together(self._result) if inspect.isawaitable(self._result[0]) else self._result
            else:
                self._result = function.function(**self._lists | shared)
        if inspect.isawaitable(self._result):
            self._result = start(self._result)

    def _log_metric(self, name: str, value: float) -> None:
        self._logged[name].append(float(value))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        for value in _listed(values):
            plain = isinstance(value, str | int | None)
            self._columns[column].append(value if plain else float(value) if _finite(value) else str(value))

    def cancel(self) -> None:
        if isinstance(self._result, Future):
            self._result.cancel()

    def _returned(self) -> Any:
        if isinstance(self._result, Future):
            with self._guarded():
                if isinstance(result := self._result.result(), BaseException):
                    raise result
            return result
        return self._result

    def scores(self) -> dict[str, list[Any]]:
        """Under the function's name its scores, and under longer names whatever else it reported."""
        name, values, count = self._function.name, _listed(self._returned()), len(self._samples)
        parts: dict[str, list[Any]] = {f"{name}/{key}": [float(np.mean(x))] * count for key, x in self._logged.items()}
        if isinstance(values, list | tuple) and len(values) == count:
            reports = [x if isinstance(x, Mapping) and "score" in x else {"score": x} for x in values]  # as verl's
            values = [report["score"] for report in reports]
            for key in dict.fromkeys(key for report in reports for key in report if key != "score"):
                parts[f"{name}/{key}"] = [float(x[key]) if _finite(x.get(key)) else None for x in reports]
        parts |= {EXTRA + column: x for column, x in self._columns.items() if len(x) == count}
        return {name: self._numbers(values)} | parts

    def metrics(self) -> dict[str, Scores]:
        """By name: each a number for every sample, or one for all."""
        result = self._returned()
        named = dict(result) if isinstance(result, Mapping) else {self._function.name: result}
        named |= {name: np.mean(values) for name, values in self._logged.items()}
        count = len(self._samples)
        return {str(name): self._numbers([x] * count if np.ndim(x) == 0 else _listed(x)) for name, x in named.items()}

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        function, samples = self._function, self._samples
        late = f"{function.label} took more than {function.group}.timeout={function.timeout:g} seconds"
        left = max(function.timeout - (time.monotonic() - self._began), min(function.timeout, 1))
        try:
            with deadline(left, f"{late} on {len(samples)} samples, the first being {samples[0]}"):
                yield
        except Late as error:
            raise UserError(f"{late} {self._where(error)}") from None
        except (Exception, SystemExit) as error:
            raise UserError(f"{function.label} raised {type(error).__name__}: {error} {self._where(error)}") from error

    def _where(self, error: BaseException) -> str:
        """The function's line that failed, and the sample that it was working on. Nothing is run again."""
        ours = (__file__, inspect.getfile(start), inspect.getfile(contextmanager))
        lines = [line for line in traceback.extract_tb(error.__traceback__) if line.filename not in ours]
        own = [line for line in lines if line.filename == lines[0].filename]
        place, samples = f"(at {own[-1].filename}:{own[-1].lineno}) " if own else "", self._samples
        for items in self._lists.values():
            if isinstance(items, Tracked) and items.reached is not None and len(items) == len(samples):
                return f"{place}on {samples[items.reached]}"
        return f"{place}on {len(samples)} samples, the first being {samples[0]}"

    def _numbers(self, values: Any) -> Scores:
        label, samples = self._function.label, self._samples
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.60}"
            raise UserError(
                f"{label} returned {got} for {len(samples)} samples, the first being {samples[0]}. "
                "Return a list with a number, or None, for each."
            )
        for value, sample in zip(values, samples, strict=True):
            if value is not None and not _finite(value):
                raise UserError(f"{label} returned {value!r:.60} for {sample}. Return None for no score.")
        return [None if value is None else float(value) for value in values]


async def _together(awaitables: Sequence[Any]) -> list[Any]:
    return await asyncio.gather(*awaitables)


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):
        return False
