"""nemo-rl COMMAND key=value ...

  train      algorithm=dpo model.path=MODEL data.train=FILE run.dir=RUN
  plan       the same keys, and plan.device=h100: memory, steps and layouts, with no GPU or weights
  eval       checkpoint=RUN, or model.path=EXPORT; any setting of the run may be changed
  generate   checkpoint=RUN, or model.path=EXPORT; [prompts=FILE] [output=FILE] [chat=false]
  export     checkpoint=RUN output=FOLDER [merged=false] [model.path=BASE] [dtype=bfloat16] [algorithm.beta=X]
  report     RUN [RUN ...] [output=FILE.html]

Algorithms: sft reward dpo ipo cpo simpo orpo kto gkd ilql ppo grpo dapo dr_grpo gspo cispo rloo rft
Presets: task=randomwalks|sentiment|arithmetic|lookup, parallel=auto|tp2_pp2|...
docs/settings.md lists every key.
"""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError, explain
from nemo_rl.imports import uncollected
from nemo_rl.launch import signals

_GROUPS = ("algorithm", "task", "parallel")


def main(arguments: Sequence[str] | None = None) -> None:
    signals.listen()
    command, *overrides = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if {"-h", "--help"} & {command, *overrides}:
        print(__doc__)
        return
    try:
        if command not in _COMMANDS:
            raise UserError(f"unknown command {command}: use one of {', '.join(_COMMANDS)}")
        _COMMANDS[command](overrides)
    except Exception as error:
        # Until the ranks are joined each finds the same fault, so one on each node tells it.
        local = (os.environ.get(name) for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"))
        if next(filter(None, local), "0") == "0" or not isinstance(error, UserError):
            print(f"error: {explain(error)}", file=sys.stderr)
        sys.exit(1)
    finally:
        if arguments is None:
            _end_processes()


def _end_processes() -> None:
    """At its exit, Python would wait for any that a reward function has left running."""
    import multiprocessing

    for process in multiprocessing.active_children():
        if not process.daemon:
            process.kill()


def example(algorithm: str) -> None:
    """Train with the command line's overrides. With no data or task among them, on random walks."""
    keys = {override.lstrip("+").partition("=")[0] for override in sys.argv[1:]}
    task = [] if keys & {"task", "data.train"} else ["task=randomwalks"]
    try:
        main(["train", f"algorithm={algorithm}", *task, *sys.argv[1:]])
    finally:
        _end_processes()


def compose(overrides: Sequence[str]) -> dict[str, Any]:
    """The settings in `conf/` with the overrides applied. Any key is let through, to be validated later."""
    import hydra
    from hydra.errors import HydraException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    package = Path(__file__).parents[1]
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


def _checked(overrides: Sequence[str], *own: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, checked as far as is quick, and apart from them the keys that a command has of its `own`."""
    given, first = _pairs(overrides), "torch" not in sys.modules
    with uncollected():
        from nemo_rl.cli.config import check

        values = compose([f"{key}={value}" for key, value in given.items() if key not in own])
        if training := "checkpoint" not in own:
            values = _resumed(values, given)
        check(values, complete=training)
        import_module("nemo_rl.cli.job")
        if first:  # so that no later collection, which would stall every rank, goes through the libraries' objects
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton would list its objects as leaked
    return values, {key: given[key] for key in own if key in given}


def _resumed(values: dict[str, Any], given: dict[str, str]) -> dict[str, Any]:
    from nemo_rl.run.stored import resumed
    from nemo_rl.settings import flatten

    presets: list[str] = []
    if "task" in given and "run.dir" in given:
        chosen = flatten(compose([f"{group}={given[group]}" for group in ("algorithm", "task") if group in given]))
        presets = [key for key in chosen if not any(f"{key}.".startswith(f"{own}.") for own in given)]
    return resumed(values, presets, follow=True)


def _train(overrides: Sequence[str]) -> None:
    values, _ = _checked(overrides)
    from nemo_rl.cli.job import run

    run(values)


def _plan(overrides: Sequence[str]) -> None:
    values, _ = _checked(overrides)
    from nemo_rl.cli.job import Job

    with signals.obeying():
        Job(values, planning=True).plan()


def _eval(overrides: Sequence[str]) -> None:
    values, own = _checked(overrides, "checkpoint")
    from nemo_rl.cli.inference import evaluate

    evaluate(values, own.get("checkpoint"))


def _generate(overrides: Sequence[str]) -> None:
    values, own = _checked(overrides, "checkpoint", "prompts", "output", "chat")
    from nemo_rl.cli.inference import generate

    generate(values, own.pop("checkpoint", None), own)


def _export(overrides: Sequence[str]) -> None:
    from nemo_rl.models.checkpoint import Checkpoint
    from nemo_rl.models.export import ExportSettings, export_to
    from nemo_rl.run.stored import base_model
    from nemo_rl.settings import nested

    settings = ExportSettings.parse(nested(_pairs(overrides)))
    checkpoint = Checkpoint.find(settings.checkpoint)
    remark = export_to(checkpoint, lambda: settings.model.path or base_model(checkpoint), settings)
    print(f"Exported {checkpoint.folder} to {settings.output}{remark}")


def _report(arguments: Sequence[str]) -> None:
    from nemo_rl.page import write_page

    outputs = [
        Path(argument.removeprefix("output=")).expanduser() for argument in arguments if argument.startswith("output=")
    ]
    runs = [Path(argument).expanduser() for argument in arguments if not argument.startswith("output=")]
    output = outputs[-1] if outputs else (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_page(runs, output)
    print(f"Wrote {output}")


_COMMANDS = {"train": _train, "plan": _plan, "eval": _eval, "generate": _generate, "export": _export, "report": _report}
