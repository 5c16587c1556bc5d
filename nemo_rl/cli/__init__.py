"""nemo-rl COMMAND key=value ...

  train      algorithm=dpo model.path=MODEL data.train=FILE run.dir=RUN
  plan       the same settings, and plan.device=h100: estimates memory and time, with no GPU or weights
  eval       checkpoint=RUN, or model.path=EXPORT; any setting of the run may be changed
  generate   checkpoint=RUN, or model.path=EXPORT; [prompts=FILE] [output=FILE] [chat=false]
  export     checkpoint=RUN output=FOLDER [merged=false] [model.path=BASE] [dtype=bfloat16] [algorithm.beta=X]
  report     RUN [RUN ...] [output=FILE.html]

Algorithms: sft reward dpo ipo cpo simpo orpo kto gkd ilql ppo grpo dapo dr_grpo gspo cispo rloo rft
Presets: task=randomwalks|sentiment|arithmetic|lookup, parallel=auto|tp2_pp2|..., recipe=ilql_8b|...

  --config-path DIR --config-name NAME   take settings from the YAML file DIR/NAME.yaml
  --multirun                             train or plan once for each value, as in optim.lr=1e-5,3e-5
  --cfg job                              print the settings that were given, and stop
  --version                              print the version
  --help                                 with algorithm=NAME, list all of that job's settings
"""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from nemo_rl.cli.arguments import Arguments
from nemo_rl.cli.composition import Composition
from nemo_rl.errors import UserError, explain
from nemo_rl.imports import uncollected
from nemo_rl.launch import signals


def main(arguments: Sequence[str] | None = None, algorithm: str | None = None) -> None:
    """`algorithm` is the default of an example script."""
    signals.listen()
    try:
        _run(Arguments.parse(sys.argv[1:] if arguments is None else arguments), algorithm)
    except Exception as error:
        # Until the ranks are joined each finds the same fault, so one on each node tells it.
        local = (os.environ.get(name) for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"))
        if next(filter(None, local), "0") == "0" or not isinstance(error, UserError):
            print(f"error: {explain(error)}", file=sys.stderr)
        sys.exit(1)
    finally:
        if arguments is None:
            _end_processes()


def _run(arguments: Arguments, algorithm: str | None) -> None:
    if arguments.version:
        print(f"nemo-rl {metadata.version('nemo-rl-trainer')}")
        return
    arguments = _with_defaults(arguments, algorithm) if algorithm else arguments
    if arguments.help or not arguments.command:
        _help(arguments)
    elif arguments.command not in _COMMANDS:
        raise UserError(f"unknown command {arguments.command}: use one of {', '.join(_COMMANDS)}")
    elif arguments.multirun:
        from nemo_rl.cli.sweep import sweep

        sweep(arguments, _checked)
    elif arguments.shows_config:
        print(Composition.of(arguments).as_yaml(), end="")
    else:
        _COMMANDS[arguments.command](arguments)


def _end_processes() -> None:
    """At its exit, Python would wait for any that a reward function has left running."""
    import multiprocessing

    for process in multiprocessing.active_children():
        if not process.daemon:
            process.kill()


def example(algorithm: str) -> None:
    """Train with the command line's settings. If they name no data, task or job file, on random walks."""
    try:
        main(["train", *sys.argv[1:]], algorithm)
    finally:
        _end_processes()


def _with_defaults(arguments: Arguments, algorithm: str) -> Arguments:
    given = arguments.settings.keys()
    if not (arguments.job_file or given & {"recipe", "task", "data.train"}):
        arguments = arguments.changed({"task": "randomwalks"})
    if "algorithm" in given or Composition.of(arguments.only("recipe")).algorithm:
        return arguments
    return arguments.changed({"algorithm": algorithm})


def _help(arguments: Arguments) -> None:
    print(__doc__)
    if arguments.command in ("train", "plan"):
        composition = Composition.of(arguments)
        if composition.algorithm:
            from nemo_rl.cli.descriptions import listing

            print(listing(composition.algorithm, composition.values(complete=False)))


def _checked(arguments: Arguments, *own: str) -> dict[str, Any]:
    """The settings, checked as far as is quick, without the keys that a command has of its `own`."""
    first = "torch" not in sys.modules
    with uncollected():
        from nemo_rl.cli.config import check

        composition = Composition.of(arguments.only(*arguments.settings.keys() - own))
        values = composition.values()
        if training := "checkpoint" not in own:
            from nemo_rl.run.stored import resumed

            values = resumed(values, composition.from_task(), follow=True)
        check(values, complete=training)
        import_module("nemo_rl.cli.job")
        if first:  # so that no later collection, which would stall every rank, goes through the libraries' objects
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton would list its objects as leaked
    return values


def _train(arguments: Arguments) -> None:
    values = _checked(arguments)
    from nemo_rl.cli.job import run

    run(values)


def _plan(arguments: Arguments) -> None:
    values = _checked(arguments)
    from nemo_rl.cli.job import Job

    with signals.obeying():
        Job(values, planning=True).plan()


def _eval(arguments: Arguments) -> None:
    values = _checked(arguments, "checkpoint")
    from nemo_rl.cli.inference import evaluate

    evaluate(values, arguments.settings.get("checkpoint"))


def _generate(arguments: Arguments) -> None:
    options = "prompts", "output", "chat"
    values = _checked(arguments, "checkpoint", *options)
    from nemo_rl.cli.inference import generate

    generate(values, arguments.settings.get("checkpoint"), arguments.only(*options).settings)


def _export(arguments: Arguments) -> None:
    from nemo_rl.models.checkpoint import Checkpoint
    from nemo_rl.models.export import ExportSettings, export_to
    from nemo_rl.run.stored import base_model
    from nemo_rl.settings import nested

    settings = ExportSettings.parse(nested(arguments.settings))
    checkpoint = Checkpoint.find(settings.checkpoint)
    remark = export_to(checkpoint, lambda: settings.model.path or base_model(checkpoint), settings)
    print(f"Exported {checkpoint.folder} to {settings.output}{remark}")


def _report(arguments: Arguments) -> None:
    from nemo_rl.page import write_page

    words = arguments.words
    outputs = [Path(word.removeprefix("output=")).expanduser() for word in words if word.startswith("output=")]
    runs = [Path(word).expanduser() for word in words if not word.startswith("output=")]
    output = outputs[-1] if outputs else (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_page(runs, output)
    print(f"Wrote {output}")


_COMMANDS = {"train": _train, "plan": _plan, "eval": _eval, "generate": _generate, "export": _export, "report": _report}
