"""`run.dir`: who may use it, and its record of metrics."""

import errno
import fcntl
import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Self

from nemo_rl import storage
from nemo_rl.errors import UserError
from nemo_rl.models.checkpoint import saved_steps

_TABLES = ("completions", "verdicts")


class RunFolder:
    """Every rank knows the paths. Only rank 0 calls the methods that read or write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.export = path / "checkpoints", path / "export"
        self.metrics, self._identity = path / "metrics.jsonl", path / "run.json"

    @classmethod
    @contextmanager
    def open(cls, given: str | None, name: str, topology: Any) -> Iterator[Self]:
        """Rank 0 chooses the path, since one made from the clock may differ between ranks."""
        with ExitStack() as stack:
            path = topology.from_first(lambda: stack.enter_context(_locked(given, name)))
            if not all(topology.gather(path.is_dir())):
                raise UserError(f"run.dir={path} is not visible on every node. Put it on a shared file system.")
            yield cls(path)

    def steps(self) -> list[int]:
        """Those that have a checkpoint."""
        return saved_steps(self.checkpoints)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def recorded(self) -> dict[str, Any] | None:
        """The id and identity of the run that has left results here, if one has."""
        if not (self.metrics.exists() and self.metrics.stat().st_size) and not self.export.exists():
            return None
        if not self._identity.exists() or self.export.exists():
            raise UserError(f"run.dir={self.path} holds results but no checkpoint to resume. Choose another run.dir.")
        return self.read_record()

    def read_record(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._identity.read_bytes()) if self._identity.exists() else None
        except ValueError as error:
            raise UserError(f"{self._identity} is not valid JSON: {error}") from error

    def record(self, run: Mapping[str, Any]) -> None:
        storage.write_text(self._identity, json.dumps(run, indent=2))

    def rewind(self, step: int) -> None:
        """Drop what was written after `step`, which is about to be run again."""
        storage.sweep(self.checkpoints)
        storage.sweep(self.path)
        lines = self.metrics.read_text(encoding="utf-8").splitlines(keepends=True) if self.metrics.exists() else []
        kept = [line for line in lines if _step_of(line) <= step]
        if kept != lines:
            storage.write_text(self.metrics, "".join(kept))
        for path in (path for table in _TABLES for path in self.path.glob(f"{table}/step_*.jsonl")):
            if int(path.stem.removeprefix("step_")) > step:
                path.unlink()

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
    except ValueError:
        return math.inf


@contextmanager
def _locked(given: str | None, name: str) -> Iterator[Path]:
    """The kernel holds the lock, so it goes when the process does, however that ends."""
    try:
        path = Path(given).expanduser().absolute() if given else _new_folder(name)
        path.mkdir(parents=True, exist_ok=True)
        file = (path / ".lock").open("w")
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
