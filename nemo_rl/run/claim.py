"""Taking a run folder on rank 0: checking that it is new or this run's own, and making it ready for the next step."""

import secrets
from typing import Any, NamedTuple

import yaml

from nemo_rl import console, storage
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.errors import UserError
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.run.datamodule import DataModule
from nemo_rl.run.identity import check_same, identity, resolved_settings
from nemo_rl.run.open_run import OpenRun
from nemo_rl.run.stored import record_as_own


class Claim(NamedTuple):
    run: dict[str, Any]  # its id, identity and best step
    finished: bool = False
    unevaluated: dict[str, float] | None = None  # the metrics of a step that was saved, and then not evaluated


def claim(
    strategy: OpenRun, algorithm: Algorithm, data: DataModule, step: int, faults: list[str], hashes: dict[str, Any]
) -> Claim:
    """`step` has the newest whole checkpoint, and `faults` says what is wrong with those after it."""
    folder, steps = strategy.folder, data.total_steps
    if not steps and (folder.metrics.exists() or folder.steps()):
        raise UserError(f"run.dir={folder.path} already holds results. Choose another for this evaluation.")
    state = Checkpoint(folder.checkpoint(step)).state if step else {"run": folder.recorded()}
    stored, current = state["run"], identity(algorithm, data, strategy.run) | hashes
    changes = check_same(stored["identity"], current, folder) if stored else []
    run = {
        "id": (stored or {}).get("id") or secrets.token_hex(8),
        "best": (stored or {}).get("best"),
        "identity": current,
    }
    unevaluated = state.get("metrics") if step and not folder.has_metrics_of(step) else None
    if step and step >= steps and unevaluated is None:
        console.say(f"{folder.path} is finished, at step {step}. A larger trainer.max_steps continues it.")
        return Claim(run, finished=True)
    folder.rewind(step or -1)
    earlier = folder.read_record() if stored else None
    folder.record(run | {"best": None, "may_change": (earlier or {}).get("may_change", [])})
    settings = resolved_settings(strategy, algorithm, data)
    storage.write_text(folder.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    record_as_own(folder.path, settings)
    for fault in faults:
        console.say(f"warning: {fault}. It is set aside, and its steps are trained again.")
    start = f"resuming from step {step}" if step else "no checkpoint yet, so starting again" if stored else "new run"
    console.say(
        f"{type(algorithm).__name__} in {folder.path}: {'; '.join([start, *changes])}. {steps} steps on "
        f"{data.statistics.size} rows; {strategy.root_device.type}, {algorithm.trainer.precision}, "
        f"{strategy.parallel.layout.describe(strategy.world.size)}."
    )
    return Claim(run, unevaluated=unevaluated)
