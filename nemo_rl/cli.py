"""nemo-rl COMMAND key=value ...

  train    train a model:       algorithm=ilql model.path=MODEL data.train=FILE run.dir=FOLDER
  eval     evaluate, no more:   algorithm=ilql model.path=FOLDER/export data.eval=FILE reward.fn=file.py:name
  export   export a checkpoint: checkpoint=FOLDER/checkpoints/step_N output=FOLDER [model.path=BASE]

Presets: task=randomwalks|sentiment|arithmetic, parallel=tp2_pp2 and others.
docs/settings.md lists every key.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError, explain
from nemo_rl.lightning import signals

_GROUPS = ("algorithm", "task", "parallel")


def main(arguments: Sequence[str] | None = None) -> None:
    signals.listen()
    command, *overrides = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if {"-h", "--help"} & {command, *overrides}:
        print(__doc__)
        return
    try:
        if command not in ("train", "eval", "export"):
            raise UserError(f"unknown command {command}: use train, eval or export")
        if command == "export":
            return _export(overrides)
        values = compose([*overrides, "trainer.max_steps=0"] if command == "eval" else overrides)
        from nemo_rl.api import run

        run(values)
    except Exception as error:
        # Until the ranks are joined each finds the same fault, so one on each node tells it.
        local = (os.environ.get(name) for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"))
        if next(filter(None, local), "0") == "0" or not isinstance(error, UserError):
            print(f"error: {explain(error)}", file=sys.stderr)
        sys.exit(1)


def example(algorithm: str) -> None:
    """Train with the command line's overrides. With no data or task among them, on random walks."""
    keys = {override.lstrip("+").partition("=")[0] for override in sys.argv[1:]}
    task = [] if keys & {"task", "data.train"} else ["task=randomwalks"]
    main(["train", f"algorithm={algorithm}", *task, *sys.argv[1:]])


def compose(overrides: Sequence[str]) -> dict[str, Any]:
    """The settings in `conf/` with the overrides applied. Any key is let through, to be validated later."""
    import hydra
    from hydra.errors import HydraException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    package = Path(__file__).parent
    folder = package / "conf" if (package / "conf").is_dir() else package.parent / "conf"  # a wheel, or a clone
    given = _pairs(overrides)
    choices = {group: given.pop(group) for group in _GROUPS if group in given}
    for group, choice in choices.items():
        names = sorted(path.stem for path in (folder / group).glob("*.yaml"))
        if choice not in [*names, "null"]:
            raise UserError(f"{group}={choice} is not known. Choose one of: {', '.join(names)}")
    texts = [f"{group}={choice}" for group, choice in choices.items() if choice != "null"]
    if (
        len(choices.keys() & {"task", "algorithm"}) == 2
        and (folder / f"recipe/{choices['task']}_{choices['algorithm']}.yaml").exists()
    ):
        texts.append(f"recipe={choices['task']}_{choices['algorithm']}")
    try:
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            config = hydra.compose("config", texts + [f"++{key}={value}" for key, value in given.items()])
            values: Any = OmegaConf.to_container(config, resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        cause = " ".join(str(error).splitlines()[: 1 if isinstance(error, HydraException) else 2])
        key = getattr(error, "override", None) or "the settings"
        raise UserError(
            f"cannot read {key.lstrip('+')}: {cause}. Quote a value that has special characters: key='\"a, b\"'"
        ) from error
    return values


def _pairs(overrides: Sequence[str]) -> dict[str, str]:
    """The last value of each key. A leading + makes no difference."""
    for override in overrides:
        if "=" not in override or override.startswith(("-", "~", "=")):
            raise UserError(f"cannot read {override}: write settings as key=value")
    return {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}


def _export(overrides: Sequence[str]) -> None:
    from nemo_rl.models.export import export_to

    given = _pairs(overrides)
    if not {"checkpoint", "output"} <= given.keys() <= {"checkpoint", "output", "model.path"}:
        raise UserError("export takes checkpoint=FOLDER and output=FOLDER, and model.path if the base model has moved")
    export_to(Path(given["checkpoint"]), Path(given["output"]), given.get("model.path"))
    print(f"Exported {given['checkpoint']} to {given['output']}")
