"""`run.dir`: who may use it, and its record of metrics."""

import errno
import fcntl
import json
import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

from nemo_rl import storage
from nemo_rl.errors import UserError
from nemo_rl.models.checkpoint import INDEX_FILE, MODEL_FOLDER, STATE_FILE, saved_steps

_TABLES = ("completions", "verdicts", "rollouts")
_OUTPUTS = (
    "config.yaml",
    "metrics.jsonl",
    "run.json",
    "report.html",
    "baseline.json",
    "export",
    "checkpoints",
    *_TABLES,
)
_CHECKPOINT_FILE = re.compile(rf"rank_\d+_\d+\.safetensors|\.?{STATE_FILE}(\.partial)?|{INDEX_FILE}|{MODEL_FOLDER}")


class RunFolder:
    """Every rank knows the paths. Only rank 0 calls the methods that read or write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.export = path / "checkpoints", path / "export"
        self.metrics, self._identity = path / "metrics.jsonl", path / "run.json"

    @classmethod
    @contextmanager
    def open(cls, given: str | None, name: str, world: Any) -> Iterator[Self]:
        """Rank 0 chooses the path, since one made from the clock may differ between ranks."""
        with ExitStack() as stack:
            path = world.from_first(lambda: stack.enter_context(_locked(given, name)))
            if not all(world.gather(path.is_dir())):
                raise UserError(f"run.dir={path} is not visible on every node. Put it on a shared file system.")
            yield cls(path)

    def steps(self) -> list[int]:
        """Those that have a checkpoint."""
        return saved_steps(self.checkpoints)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def check_ours(self) -> None:
        """Refuse a folder in which a run would overwrite what no run of ours has made."""
        taken = [name for name in _OUTPUTS if os.path.lexists(self.path / name)]
        if taken and not self.read_record() and not any(self.checkpoints.glob(f"step_*/{STATE_FILE}")):
            raise UserError(
                f"run.dir={self.path} has a {taken[0]} that no run made, and a run would overwrite it. "
                "Choose another run.dir."
            )

    def recorded(self) -> dict[str, Any] | None:
        """The record of a run that has left results here, and no checkpoint. One that failed may be started afresh."""
        self.check_ours()
        if self.export.exists():
            raise UserError(f"run.dir={self.path} holds results but no checkpoint to resume. Choose another run.dir.")
        record = self.read_record()
        has_results = self.metrics.exists() and self.metrics.stat().st_size
        return record if has_results and record and not record.get("error") else None

    def read_record(self) -> dict[str, Any] | None:
        """The run's id and identity, its warnings, and the error that ended its last launch."""
        with suppress(OSError, ValueError, TypeError):
            if {"id", "identity"} <= set(record := json.loads(self._identity.read_bytes())):
                return record
        return None

    def record(self, run: Mapping[str, Any]) -> None:
        storage.write_text(self._identity, json.dumps(run, indent=2))

    def amend_record(self, **changes: Any) -> None:
        if (record := self.read_record()) and record | changes != record:
            self.record(record | changes)

    def has_metrics_of(self, step: int) -> bool:
        return any(_step_of(line) == step for line in self._metric_lines())

    def _metric_lines(self) -> list[str]:
        return self.metrics.read_text("utf-8", "replace").splitlines(keepends=True) if self.metrics.exists() else []

    def rewind(self, step: int) -> None:
        """Drop what was written after `step`, which is about to be run again. Later checkpoints are damaged."""
        storage.sweep(self.checkpoints, "step_*")
        storage.sweep(self.path, "export")
        for later in (saved for saved in self.steps() if saved > step):
            names = (self.checkpoints / f"damaged_{number}_step_{later}" for number in count(1))
            self.checkpoint(later).rename(next(name for name in names if not name.exists()))
        lines = self._metric_lines()
        if (kept := [line for line in lines if _step_of(line) <= step]) != lines:
            storage.write_text(self.metrics, "".join(kept))
        for path in (path for table in _TABLES for path in self.path.glob(f"{table}/step_*.jsonl")):
            if (number := path.stem.removeprefix("step_")).isdigit() and int(number) > step:
                path.unlink()

    def prune(self, keep: int, best: Mapping[str, Any] | None) -> None:
        """Delete all but the newest checkpoints and the best. One to which the user has added files stays too."""
        for step in self.steps()[:-keep]:
            ours = all(_CHECKPOINT_FILE.fullmatch(name) for name in os.listdir(self.checkpoint(step)))
            if ours and step != (best or {}).get("step"):
                storage.discard(self.checkpoint(step))

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def write_table(self, table: str, step: int, rows: list[dict[str, Any]]) -> None:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        storage.write_text(self.path / table / f"step_{step}.jsonl", text)


def _step_of(line: str) -> float:
    """A line that a kill or a full disk cut short belongs to no step."""
    try:
        return json.loads(line)["step"] if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


@contextmanager
def _locked(given: str | None, name: str) -> Iterator[Path]:
    """The kernel holds the lock, so it goes when the process does, however that ends."""
    try:
        path = Path(given).expanduser().absolute() if given else _new_folder(name)
        path.mkdir(parents=True, exist_ok=True)
        RunFolder(path).check_ours()
        file = (path / ".lock").open("a")
    except OSError as error:
        raise UserError(f"cannot write to run.dir={given or 'runs'}: {error.strerror}") from error
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"run.dir={path} is in use by another live job") from error
            raise UserError(f"run.dir={path} is on a file system that cannot lock files: {error.strerror}") from error
        try:
            yield path
        finally:
            if not given and os.listdir(path) == [".lock"]:  # the run was refused before it began
                shutil.rmtree(path, ignore_errors=True)


def _new_folder(name: str) -> Path:
    if any(int(os.environ.get(key, "0")) for key in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")):
        raise UserError("this job was restarted, but has no run.dir to resume from. Set run.dir to its earlier folder.")
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in count(1):
        path = Path(stem if number == 1 else f"{stem}-{number}").absolute()
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path
