"""What a run folder holds. The run may be live, or may have been killed in the middle of a write."""

import json
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from nemo_rl.errors import UserError
from nemo_rl.settings import flatten

_TOTALS = ("time/step", "time/eval", "time/eval_generation")


class RunResults:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self.settings = _read_settings(path / "config.yaml")
        self.error, self.warnings = _read_status(path / "run.json")
        self.step: int | None = None
        self.unreadable = 0
        points: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for row in read_rows(path / "metrics.jsonl"):
            if not isinstance(step := row.pop("step", None), int):
                self.unreadable += 1
                continue
            self.step = step
            for metric, value in row.items():
                points[metric].fromlist([step, value if isinstance(value, float | int) else math.nan])
        # [2, points]: the steps, then the values, with NaN for null
        self.curves = {metric: np.frombuffer(pairs).reshape(-1, 2).T for metric, pairs in points.items()}

    def last(self, metric: str) -> float | None:
        return float(self.curves[metric][1, -1]) if metric in self.curves else None

    def seconds(self, metric: str) -> float:
        return float(np.nansum(self.curves[metric][1])) if metric in self.curves else 0.0

    def phases(self) -> dict[str, float]:
        """Seconds of the whole run in each phase. They add up to the seconds in its steps."""
        timed = [metric for metric in self.curves if metric.startswith("time/") and metric not in _TOTALS]
        phases = {metric.removeprefix("time/"): self.seconds(metric) for metric in timed}
        rest = max(self.seconds("time/step") - sum(phases.values()), 0.0)
        return dict(sorted(phases.items(), key=lambda phase: -phase[1])) | {"other": phases.get("other", 0.0) + rest}


def read_runs(folders: Sequence[Path]) -> list[RunResults]:
    """Each is named by as much of the end of its path as tells it from the others."""
    for folder in folders:
        if not (folder / "metrics.jsonl").is_file() and not (folder / "run.json").is_file():
            fault = "has no metrics.jsonl" if folder.is_dir() else "is not a folder"
            raise UserError(f"{folder} {fault}. Give the run.dir of a run.")
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    runs = []
    for path in paths:
        depth = 1
        while any(other != path and other.parts[-depth:] == path.parts[-depth:] for other in paths):
            depth += 1
        runs.append(RunResults(path, str(Path(*path.parts[-depth:]))))
    return runs


def differences(runs: Sequence[RunResults]) -> dict[str, list[str]]:
    """Each run's value of the settings that differ; empty where a run has no such setting."""
    table = {
        key: [json.dumps(run.settings[key], ensure_ascii=False) if key in run.settings else "" for run in runs]
        for key in sorted({key for run in runs for key in run.settings} - {"run.dir"})
    }
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """A damaged line gives an empty row, and a missing file none: a resume deletes files while we read."""
    try:
        file = path.open(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return
    with file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            yield row if isinstance(row, dict) else {}


def _read_status(path: Path) -> tuple[str, list[str]]:
    """The error that ended the run's last launch, if one did, and its warnings."""
    try:
        record = json.loads(path.read_bytes())
        return str(record.get("error") or ""), list(map(str, record.get("warnings") or ()))
    except (FileNotFoundError, ValueError, AttributeError, TypeError):
        return "", []


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (FileNotFoundError, yaml.YAMLError):
        return {}
    # YAML reads a name like 2026-01-31 as a date.
    return flatten(json.loads(json.dumps(settings, default=str))) if isinstance(settings, dict) else {}
