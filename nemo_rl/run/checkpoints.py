"""Finding the checkpoint to resume from, and restoring it."""

import json
from typing import Any

import numpy as np
import torch

from nemo_rl import storage
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.errors import UserError
from nemo_rl.models.checkpoint import STATE_FILE, Checkpoint, DamagedCheckpoint
from nemo_rl.rollout.backlog import ARRAYS
from nemo_rl.run.open_run import OpenRun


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
    for name, policy in engines(algorithm).items():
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
    checkpoint.check_base(algorithm.pretrained, strategy.world.map)
    for name, policy in engines(algorithm).items():
        policy.load(checkpoint.tensors, f"{name}/weight/")
    algorithm.state.update(checkpoint.state["algorithm"])


def engines(algorithm: Algorithm) -> dict[str, Any]:
    """The policies as the engine's own objects, whose state algorithms do not see."""
    return dict(algorithm.policies)
