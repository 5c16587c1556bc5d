"""The settings that a run folder holds, for resuming, evaluating or exporting it.

A folder is data. The settings that name code, a host or another file are its *references*, and they are followed only
if a record outside the folder shows that this user gave them.
"""

import datetime
import hashlib
import json
import os
import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml

from nemo_rl import console
from nemo_rl.algorithms.settings import ALGORITHMS, BY_CLASS, command_name
from nemo_rl.errors import UserError, redacted
from nemo_rl.models.checkpoint import Checkpoint, DamagedCheckpoint
from nemo_rl.run.folder import RunFolder
from nemo_rl.settings import flatten, merge, nested

REFERENCES = (
    *("algorithm._target_", "algorithm.teacher", "model.path", "model.lora.path", "data.train", "data.eval"),
    *("rollout.tools", "rollout.environment"),
    *("reward.fn", "reward.metric_fn", "reward.model", "judge.fn", "judge.model", "judge.url", "logger"),
)
_JUDGE = {"judge.fn", "judge.model", "judge.url"}
# These describe one launch and its machine, so each launch chooses them anew.
_OF_THE_LAUNCH = re.compile(r"parallel\.|versions\.|run\.dir$|trainer\.(?!max_steps)")
# For each setting that format 1 has no key for: the value that gives what its runs did.
_ADDED = {
    "data.format": "raw",
    "data.end_every_answer": False,
    "data.split_documents": False,
    "generation.skip_special_tokens": True,
    "model.lora.targets": [],
    "optim.warmup_ratio": 0.0,
}
_ADDED_TO_ILQL = {
    "algorithm.q_head": "full",
    "algorithm.td_lambda": 0.0,
    "algorithm.head_lr": None,
    "algorithm.target_warmup": False,
}
_ADDED_TO_PPO = {"algorithm.center_rewards": False, "algorithm.head_lr": None}
_ADDED_TO_CLIPPED = {"algorithm.importance_cap": None}


def with_added_settings(identity: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's identity, as this release would have written it."""
    if "data.format" in identity:
        return dict(identity)
    added = dict(_ADDED)
    added |= _ADDED_TO_ILQL if {"algorithm.expectile", "algorithm.q_heads"} <= identity.keys() else {}  # or a subclass
    added |= _ADDED_TO_PPO if {"algorithm.gae_lambda", "algorithm.critic"} <= identity.keys() else {}
    added |= (
        _ADDED_TO_CLIPPED
        if {"algorithm.clip", "algorithm.kl_weight", "algorithm.group_size"} <= identity.keys()
        else {}
    )
    return added | dict(identity)


class StoredRun:
    def __init__(self, folder: Path | None, identity: Mapping[str, Any], more: Mapping[str, Any]) -> None:
        """`more` has the settings that a checkpoint holds besides its identity. `config.yaml` has them all."""
        self.folder, self.identity, self.algorithm = folder, dict(identity), str(identity["algorithm"])
        # The identity has hashes in the place of files, and the rewards by their names.
        values = {key: x for key, x in with_added_settings(identity).items() if "." in key and key not in REFERENCES}
        values |= {"algorithm._target_": command_name(self.algorithm)} | flatten(more) | _read_config(folder)
        if "run.date" not in values and folder and (record := folder / "run.json").exists():
            # Format 1 has no date. This file was written at the last launch, whose date the data was rendered with.
            values["run.date"] = datetime.date.fromtimestamp(record.stat().st_mtime).isoformat()
        self._references = _references(values)
        self._values = {
            key: value
            for key, value in values.items()
            if key not in self._references and not _OF_THE_LAUNCH.match(key) and not _follows_training(key, values)
        }

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        state, parent = checkpoint.state, checkpoint.folder.absolute().parent
        more = {"algorithm": checkpoint.head_settings, "model": checkpoint.model.model_dump()}
        return cls(parent.parent if parent.name == "checkpoints" else None, state["run"]["identity"], more)

    @classmethod
    def to_resume(cls, run_dir: Any) -> Self | None:
        """The run that training in `run_dir` would go on with, if there is one."""
        if not isinstance(run_dir, str | os.PathLike):
            return None
        folder = RunFolder(Path(run_dir).expanduser())
        for step in reversed(folder.steps()):
            with suppress(DamagedCheckpoint):  # which is set aside, or refused, when the run starts
                return cls.of(Checkpoint(folder.checkpoint(step)))
        record = None if folder.steps() else folder.recorded()
        return cls(folder.path, record["identity"], {}) if record else None

    @classmethod
    def around(cls, export: Path) -> Self | None:
        """The run in whose folder an export lies."""
        folder = RunFolder(export.absolute().parent)
        record = folder.read_record()
        return cls(folder.path, record["identity"], {}) if record else None

    @property
    def settings(self) -> dict[str, Any]:
        """All but the references."""
        return nested({key: value for key, value in self._values.items() if key not in REFERENCES})

    def names(self, key: str) -> bool:
        return key in self._references

    def references(self, given: Mapping[str, Any], wanted: Collection[str] = REFERENCES) -> dict[str, Any]:
        """Those of the `wanted` references that the user has not `given`."""
        keys = set(wanted) - flatten(given).keys()
        if flatten(given).keys() & _JUDGE:  # they name one judge between them
            keys -= _JUDGE
        needed = {key: value for key, value in self._references.items() if key in keys}
        if needed and not (self.folder and _record(self.folder, self._references).exists()):
            overrides = " ".join(shlex.quote(f"{key}={_written(value)}") for key, value in needed.items())
            raise UserError(
                f"{self.folder or 'the checkpoint'} names code, hosts or files outside it, and there is no record that "
                f"you made it. To allow those, add: {console.printable(overrides)}"
            )
        return nested(needed | {key: value for key, value in self._values.items() if key in keys and value})


def resumed(values: Mapping[str, Any], presets: Collection[str] = (), follow: bool = False) -> dict[str, Any]:
    """A job's settings, with those that it does not give taken from the run in its `run.dir`.

    The keys in `presets` came from a task, which a release may change, so they count as not given. With `follow`, the
    run's references are taken too.
    """
    stored = StoredRun.to_resume(values["run"].get("dir") if isinstance(values.get("run"), Mapping) else None)
    given = {key: value for key, value in flatten(values).items() if key not in presets or key in REFERENCES}
    target = given.get("algorithm._target_", stored and stored.algorithm)
    name = target.__name__ if isinstance(target, type) else re.split("[.:]", str(target))[-1]
    if not stored or command_name(name) != command_name(stored.algorithm):  # which is then refused as another run
        return dict(values)
    settings = stored.settings
    if "trainer.max_epochs" in given:
        settings.pop("trainer", None)
    settings = merge(settings, stored.references(nested(given)) if follow else {})
    return merge(merge(values, settings), nested(given))


def as_job(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """A run's `config.yaml`, as the settings that repeat the run."""
    values = with_added_settings(flatten(recorded))
    return nested(
        {
            key: value
            for key, value in values.items()
            if not (key.startswith("versions.") or _follows_training(key, values))
            and not (key in ("task", "logger") and value is None)
        }
    )


def base_model(checkpoint: Checkpoint) -> str:
    """Where its base model is. One on this machine needs no record, as the checkpoint must know its hash to use it."""
    path = checkpoint.model.path
    if os.path.exists(os.path.expanduser(path)):
        return path
    return StoredRun.of(checkpoint).references({}, ["model.path"])["model"]["path"]


def record_as_own(folder: Path, settings: Mapping[str, Any]) -> None:
    """Note, outside the folder, that this user gave the references among a run's `settings`."""
    with suppress(OSError):  # with no writable home, the user gives them again
        path = _record(folder, _references(flatten(settings)))
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        path.touch()


def _record(folder: Path, references: Mapping[str, Any]) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "nemo-rl-trainer", "runs")
    about = json.dumps([str(folder.resolve()), references], sort_keys=True, default=str)
    return home / hashlib.sha256(about.encode()).hexdigest()


def _references(values: Mapping[str, Any]) -> dict[str, Any]:
    built_in = set(ALGORITHMS)
    built_in |= {f"nemo_rl.algorithms.{module}.{name}" for module in built_in for name in BY_CLASS}
    harmless = {"algorithm._target_": built_in, "logger": {"none", "tensorboard"}}
    return {key: values[key] for key in REFERENCES if values.get(key) and str(values[key]) not in harmless.get(key, ())}


def _read_config(folder: Path | None) -> dict[str, Any]:
    if not (folder and (path := folder / "config.yaml").exists()):
        return {}
    try:
        values = flatten(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise UserError(f"cannot read {path}: {error}. Delete it, and give the run's settings again.") from error
    if "{{" not in str(values.get("model.chat_template") or "{{"):  # it would be read as a file's name
        raise UserError(f"{path} has a model.chat_template that is not a template")
    return values


def _follows_training(key: str, values: Mapping[str, Any]) -> bool:
    """Whether it is a `generation.eval.*` setting that only repeats its `generation.*` one."""
    return key.startswith("generation.eval.") and values[key] == values.get(key.replace(".eval", ""))


def _written(value: Any) -> str:
    """A value as the command line takes it."""
    if isinstance(value, list):
        return _written(value[0]) if len(value) == 1 else f"[{','.join(map(_written, value))}]"
    text = redacted(str(value))
    return text if re.fullmatch(r"[\w./:@*-]+", text) else json.dumps(text, ensure_ascii=False)
