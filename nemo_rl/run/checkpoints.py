"""Saving and restoring: all ranks write side by side, and rank 0 publishes the whole and then prunes."""

import json
import shutil
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl import storage
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.errors import UserError
from nemo_rl.models import budgets
from nemo_rl.models.checkpoint import FORMAT, MODEL_FOLDER, STATE_FILE, Checkpoint, DamagedCheckpoint
from nemo_rl.models.tensors import slice_key, write_tensors
from nemo_rl.rollout.backlog import ARRAYS
from nemo_rl.run.open_run import OpenRun


def save(strategy: OpenRun, algorithm: Algorithm, step: int, run: dict[str, Any], metrics: dict[str, float]) -> None:
    """`run` is the run's id, identity and best step. `metrics` are the step's own, from before its evaluation."""
    folder, world, policies = strategy.folder, strategy.world, _engines(algorithm)
    path = folder.checkpoint(step)
    staged = storage.scratch(path)

    def everywhere(work: Callable[[], Any]) -> list[Any]:
        """Waits for every rank even if one fails, so that nothing is still writing when the files go."""
        try:
            outcome = work()
        except OSError as error:
            outcome = error
        outcomes = world.gather(outcome)
        for failure in outcomes:
            if isinstance(failure, OSError):
                world.from_first(lambda: shutil.rmtree(staged, ignore_errors=True))
                raise UserError(f"cannot write the checkpoint {path}: {failure}. Earlier checkpoints are whole.")
        return outcomes

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, policy in policies.items():
            yield from ((f"{name}/{slice_key(piece)}", piece.view) for piece in policy.state.owned())
        if world.first:
            yield from ((f"memo/{name}", values) for name, values in algorithm.memo.items())
            yield from (
                (f"backlog/{name}", torch.from_numpy(x)) for name, x in algorithm.rollouts.backlog.arrays().items()
            )

    def write() -> dict[str, str]:
        """Gives each file's checksum."""
        staged.mkdir(parents=True, exist_ok=True)
        paths = (staged / f"rank_{world.rank}_{number}.safetensors" for number in count())
        size = budgets.HOST_CHECKPOINT_BYTES if strategy.root_device.type == "cpu" else None
        written = sorted(set(write_tensors(tensors(), paths, size).values()))
        if world.first:
            try:
                algorithm.pretrained.save_description(staged / MODEL_FOLDER)
            except Exception as error:  # the tokenizer's library has no narrower class for a full disk
                raise OSError(str(error)) from error
            written += sorted(file for file in (staged / MODEL_FOLDER).rglob("*") if file.is_file())
        for file in written:
            storage.sync(file)
        return {str(file.relative_to(staged)): storage.checksum(file) for file in written}

    checksums = {name: value for own in everywhere(write) for name, value in own.items()}
    state = {
        "format": FORMAT,
        "step": step,
        "files": [name for name in checksums if name.endswith(".safetensors")],
        "checksums": checksums,
        "dtype": str(strategy.dtype).removeprefix("torch."),
        "updates": {name: policy.updates for name, policy in policies.items()},
        "algorithm": algorithm.state,
        "model": algorithm.model_settings.model_dump(),
        "head_settings": algorithm.settings.model_dump(include=set(algorithm.head_settings)),
        "run": run,
        "metrics": metrics,
    }

    def publish() -> None:
        (staged / STATE_FILE).write_text(json.dumps(state, indent=2))
        if folder.metrics.exists():
            storage.sync(folder.metrics)
        storage.publish(path)
        folder.prune(strategy.run.keep, run["best"])

    everywhere(publish if world.first else lambda: None)


def amend(strategy: OpenRun, step: int, run: dict[str, Any]) -> None:
    """On rank 0: note in a checkpoint that the evaluation after it found it the best."""
    folder = strategy.folder
    state = Checkpoint(folder.checkpoint(step)).state | {"run": run}
    storage.write_text(folder.checkpoint(step) / STATE_FILE, json.dumps(state, indent=2))
    folder.prune(strategy.run.keep, run["best"])


def newest_whole(strategy: OpenRun) -> tuple[int, list[str]]:
    """The step to resume from, or 0; and what is wrong with each newer checkpoint. The ranks share the reading."""
    folder, world, faults = strategy.folder, strategy.world, list[str]()
    for step in reversed(world.from_first(folder.steps)):
        try:
            Checkpoint(folder.checkpoint(step)).verify(world.map)
        except DamagedCheckpoint as fault:
            faults.append(str(fault))
        else:
            return step, faults
    if faults:
        raise UserError(f"{faults[0]}, and no earlier one is whole. Restore it, or choose a new run.dir.")
    return 0, []


def restore(algorithm: Algorithm, checkpoint: Checkpoint) -> None:
    for name, policy in _engines(algorithm).items():
        policy.state.restore(
            lambda piece, name=name: checkpoint.tensors.fill(piece._replace(name=f"{name}/{piece.name}")),
            checkpoint.state["updates"][name],
        )
    algorithm.state.update(checkpoint.state["algorithm"])
    algorithm.memo.update({name: checkpoint.tensors.read(f"memo/{name}") for name in algorithm.memo})
    if "backlog/about" in checkpoint.tensors:
        dtypes = {name: torch.from_numpy(np.empty(0, dtype)).dtype for name, dtype in ARRAYS.items()}
        algorithm.rollouts.restore(
            {name: checkpoint.tensors.read(f"backlog/{name}", x).numpy() for name, x in dtypes.items()}
        )


def load(strategy: OpenRun, algorithm: Algorithm, checkpoint: Checkpoint) -> None:
    """The weights alone, for a policy that is not trained further."""
    strategy.world.from_first(lambda: checkpoint.check_base(algorithm.pretrained))
    for name, policy in _engines(algorithm).items():
        policy.load(checkpoint.tensors, f"{name}/weight/")
    algorithm.state.update(checkpoint.state["algorithm"])


def _engines(algorithm: Algorithm) -> dict[str, Any]:
    """The policies as the engine's own objects, whose state algorithms do not see."""
    return dict(algorithm.policies)
