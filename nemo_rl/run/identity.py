"""What a run is: all of its settings, and the part of them that a resume may not change."""

import json
import re
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.errors import UserError
from nemo_rl.models.adapter import adapter_digest
from nemo_rl.run.callbacks import Observer
from nemo_rl.run.datamodule import DataModule
from nemo_rl.run.folder import RunFolder
from nemo_rl.run.open_run import OpenRun
from nemo_rl.run.settings import RunSettings
from nemo_rl.run.stored import with_added_settings
from nemo_rl.settings import flatten

_PACKAGES = ("nemo-rl-trainer", "torch", "megatron-core", "nemo_toolkit", "pytorch-lightning", "transformers")
_CONTENTS = {
    "model.path": "the base model (model.path)",
    "model.lora.path": "the starting adapter (model.lora.path)",
    "data.train": "the training data (data.train, as encoded)",
    "algorithm.teacher": "the teacher (algorithm.teacher)",
    "reward.model": "the reward model (reward.model)",
}


def _plain(values: Any) -> Any:
    return json.loads(json.dumps(values, default=lambda value: getattr(value, "__name__", type(value).__name__)))


def resolved_settings(strategy: OpenRun, algorithm: Algorithm, data: DataModule) -> dict[str, Any]:
    trainer, kind = algorithm.trainer, type(algorithm)
    return _plain(
        {
            "task": strategy.task,
            "logger": strategy.logger,
            "algorithm": {"_target_": f"{kind.__module__}.{kind.__qualname__}", **algorithm.settings.model_dump()},
            "model": algorithm.model_settings.model_dump(),
            "parallel": strategy.parallel.model_dump(),
            "data": data.settings.model_dump(),
            "batch": {"size": data.batch_size, "max_tokens": strategy.max_tokens},
            "optim": algorithm.optim.model_dump(),
            "generation": algorithm.generation.model_dump() | {"eval": algorithm.generation.evaluation.model_dump()},
            "rollout": algorithm.rollout.model_dump(),
            "reward": algorithm.reward.model_dump(),
            **{o.group: o.settings.model_dump() for o in trainer.callbacks if isinstance(o, Observer)},  # type: ignore[attr-defined]
            "run": strategy.run.model_dump() | {"dir": str(strategy.folder.path), "date": strategy.date.isoformat()},
            "trainer": {
                "accelerator": strategy.root_device.type,
                "devices": trainer.num_devices,
                "num_nodes": trainer.num_nodes,
                "precision": trainer.precision,
                "max_steps": data.total_steps,
            },
            "versions": {name: _version(name) for name in _PACKAGES},
        }
    )


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def identity(algorithm: Algorithm, data: DataModule, run: RunSettings) -> dict[str, Any]:
    """All but the hashes of models, which `contents` has."""
    model = algorithm.model_settings
    values = {
        "algorithm": type(algorithm).__name__,
        "data.train": data.statistics.fingerprint,
        **flatten(data.settings.model_dump(include={"format", "end_every_answer", "split_documents"}), "data."),
        "data.shuffle": data.settings.shuffle,
        "batch.size": data.batch_size,
        "run.seed": run.seed,
        "model.num_layers_unfrozen": model.num_layers_unfrozen,
        **flatten(model.lora.model_dump(exclude={"path"}), "model.lora."),
        **(
            flatten(model.model_dump(include={"train_router", "balancing_weight"}), "model.")
            if algorithm.pretrained.architecture.experts
            else {}
        ),
        **algorithm.identity(),
        **flatten(algorithm.optim.model_dump(), "optim."),
    }
    return _plain(values)


def contents(algorithm: Algorithm) -> dict[str, Any]:
    """Models count by their content, so they may move. Every rank calls it, and hashes some of their files."""
    own = {
        "model.path": algorithm.pretrained.fingerprint(algorithm.run.ranks.map),
        "model.lora.path": adapter_digest(algorithm.model_settings),
    }
    return own | algorithm.contents()


def remedies(error: str, identity: Mapping[str, Any]) -> set[str]:
    """The settings that an error tells the user to change, and that a resume would otherwise refuse."""
    return {key for key in identity if key.startswith(("optim.", "generation.")) and re.search(rf"{key}\b", error)}


def check_same(stored: dict[str, Any], current: dict[str, Any], folder: RunFolder) -> list[str]:
    """Gives a sentence for each change that is allowed since an error of the run asked for it."""
    older, stored = "data.format" not in stored, with_added_settings(stored)
    allowed = (folder.read_record() or {}).get("may_change", ())
    changes = {
        key: f"{_CONTENTS[key]} differs" if key in _CONTENTS else f"{key} was {value}, and is now {current[key]}"
        for key, value in stored.items()
        if current.get(key, value) != value
    }
    refused = ["algorithm"] if "algorithm" in changes else [key for key in changes if key not in allowed]
    if older and refused == ["data.train"]:
        raise UserError(
            f"run.dir={folder.path} cannot go on: its training data no longer gives the tokens that it began with. "
            "Unless you changed the data, the release that began it misread some rows, as by dropping their tools or "
            "system prompts; the changelog lists the cases. Keep what it learned with "
            f"`nemo-rl export checkpoint={folder.path} output=FOLDER`, and start a new run from that."
        )
    if refused:
        raise UserError(
            f"run.dir={folder.path} holds another run: {'; '.join(changes[key] for key in refused)}. "
            "Undo that to resume, or choose a new run.dir."
        )
    return list(changes.values())
