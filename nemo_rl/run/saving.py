"""Writing a checkpoint: all ranks write side by side, and rank 0 publishes the whole and then prunes.

Training waits only while each rank copies its state to host memory. A thread does the rest.
"""

import json
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from nemo_rl import storage
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.errors import UserError
from nemo_rl.launch import machine
from nemo_rl.models import budgets
from nemo_rl.models.checkpoint import FORMAT, INDEX_FILE, MODEL_FOLDER, STATE_FILE
from nemo_rl.models.tensors import slice_key, write_tensors
from nemo_rl.run.checkpoints import engines
from nemo_rl.run.open_run import OpenRun

# Each file's checksum, and each tensor file's keys.
type _Written = tuple[dict[str, str], dict[str, dict[str, list[int]]]]


class Saver:
    """Every rank makes the same calls. One checkpoint is under way at a time."""

    def __init__(self, strategy: OpenRun, algorithm: Algorithm) -> None:
        self._strategy, self._algorithm = strategy, algorithm
        self._copies: dict[str, Tensor] = {}  # kept, since new memory takes longer to map than to fill
        self._pending: Future[None] | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Until the checkpoint is whole on the disk. Raises what kept it from that."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def start(self, step: int, run: dict[str, Any], metrics: dict[str, float], hurried: bool) -> None:
        """`run` is the run's id, identity and best step. `metrics` are the step's own, from before its evaluation.

        If the caller will wait at once, or the host has no room for a copy, the files are written from the live state.
        """
        self.wait()
        algorithm, path = self._algorithm, self._strategy.folder.checkpoint(step)
        state = {
            "format": FORMAT,
            "step": step,
            "dtype": str(self._strategy.dtype).removeprefix("torch."),
            "updates": {name: policy.updates for name, policy in algorithm.policies.items()},
            "algorithm": algorithm.state,
            "model": algorithm.model_settings.model_dump(),
            "head_settings": algorithm.settings.model_dump(include=set(algorithm.head_settings)),
            "run": run,
            "metrics": metrics,
        }
        state, tensors = json.loads(json.dumps(state)), dict(self._tensors())
        description = _attempt(self._description)
        if hurried or not self._has_room(sum(tensor.nbytes for tensor in tensors.values())):
            written = _attempt(lambda: self._write(path, tensors.items(), description))
            self._in_background(lambda: self._publish(path, state, written))
            return
        for key, tensor in tensors.items():
            if key not in self._copies or self._copies[key].shape != tensor.shape:
                self._copies[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._copies[key].copy_(tensor)
        copies = [(key, self._copies[key]) for key in tensors]
        self._in_background(
            lambda: self._publish(path, state, _attempt(lambda: self._write(path, copies, description)))
        )

    def _has_room(self, size: int) -> bool:
        """Whether the copies of this node's ranks take under half of its free memory, and of its container's limit."""
        ranks = self._algorithm.trainer.num_devices
        return bool(self._copies) or 2 * size < min(
            psutil.virtual_memory().available // ranks, machine.memory("cpu", ranks) // 2
        )

    def _in_background(self, work: Callable[[], None]) -> None:
        self._pending = pending = Future[None]()

        def run() -> None:
            try:
                work()
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        threading.Thread(target=run, daemon=True).start()

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        algorithm = self._algorithm
        for name, policy in engines(algorithm).items():
            yield from ((f"{name}/{slice_key(piece)}", piece.view) for piece in policy.state.owned())
        if self._strategy.world.first:
            yield from ((f"memo/{name}", values) for name, values in algorithm.memo.items())
            yield from (
                (f"backlog/{name}", torch.from_numpy(x)) for name, x in algorithm.rollouts.backlog.arrays().items()
            )

    def _description(self) -> dict[str, bytes]:
        try:
            return self._algorithm.pretrained.description if self._strategy.world.first else {}
        except Exception as error:  # the tokenizer's library has no narrower class for a full disk
            raise OSError(str(error)) from error

    def _write(
        self, path: Path, tensors: Iterable[tuple[str, Tensor]], description: dict[str, bytes] | Exception
    ) -> _Written:
        if isinstance(description, Exception):
            raise description
        (staged := storage.scratch(path)).mkdir(parents=True, exist_ok=True)
        paths = (staged / f"rank_{self._strategy.world.rank}_{number}.safetensors" for number in count())
        size = budgets.HOST_CHECKPOINT_BYTES if self._strategy.root_device.type == "cpu" else None
        homes, index = write_tensors(tensors, paths, size), dict[str, dict[str, list[int]]]()
        for key, tensor in tensors:
            index.setdefault(homes[key].name, {})[key] = list(tensor.shape)
        for name, content in description.items():
            (file := staged / MODEL_FOLDER / name).parent.mkdir(exist_ok=True, parents=True)
            file.write_bytes(content)
        names = [*index, *(f"{MODEL_FOLDER}/{name}" for name in description)]
        for name in names:
            storage.sync(staged / name)
        return {name: storage.checksum(staged / name) for name in names}, index

    def _publish(self, path: Path, state: dict[str, Any], written: _Written | Exception) -> None:
        """Waits for every rank even if one has failed, so that nothing is still writing when the files go."""
        folder, ranks, staged = self._strategy.folder, self._strategy.background, storage.scratch(path)
        outcomes = ranks.to_first(written)

        def publish() -> None:
            if failure := next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None):
                raise failure
            checksums = {name: value for own, _ in outcomes for name, value in own.items()}
            index = {name: keys for _, own in outcomes for name, keys in own.items()}
            (staged / INDEX_FILE).write_text(json.dumps(index))
            checksums[INDEX_FILE] = storage.checksum(staged / INDEX_FILE)
            (staged / STATE_FILE).write_text(
                json.dumps(state | {"files": list(index), "checksums": checksums}, indent=2)
            )
            if folder.metrics.exists():
                storage.sync(folder.metrics)
            storage.publish(path, synced=checksums.keys() - {INDEX_FILE})
            folder.prune(self._strategy.run.keep, state["run"]["best"])

        def attempt() -> str | None:
            if failure := _attempt(publish):
                shutil.rmtree(staged, ignore_errors=True)
            return failure and str(failure)

        if (failure := ranks.from_first(attempt)) is not None:
            raise UserError(f"cannot write the checkpoint {path}: {failure}. Earlier checkpoints are whole.")


def _attempt(work: Callable[[], Any]) -> Any:
    """Its result, or what it raised."""
    try:
        return work()
    except Exception as error:
        return OSError(str(error) or type(error).__name__)
