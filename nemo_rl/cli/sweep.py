"""`--multirun`: a run for each combination of the swept values, one after another, each in a process of its own."""

import datetime
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from itertools import product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from nemo_rl.cli.arguments import Arguments
from nemo_rl.cli.composition import Composition
from nemo_rl.errors import UserError
from nemo_rl.launch import signals
from nemo_rl.launch.ranks import detect
from nemo_rl.launch.spawn import tie_to_parent
from nemo_rl.settings import flatten

_LONGEST_NAME = 120


def sweep(arguments: Arguments, check: Callable[[Arguments], object]) -> None:
    """All runs are checked before any starts. One that fails does not stop the others, but a request to stop does."""
    if arguments.command not in ("train", "plan") or arguments.shows_config:
        raise UserError("--multirun works with train and plan, and without --cfg")
    runs, failed = _runs(arguments), []
    for run in runs.values():
        check(run)
    for number, (folder, run) in enumerate(runs.items(), 1):
        print(f"Run {number} of {len(runs)}: {folder}", flush=True)
        code = _launch(run)
        stop = next((signals.EXIT_CODES[name] for name in signals.received), code)
        if stop in signals.EXIT_CODES.values():
            sys.exit(stop)
        failed += [folder] * bool(code)
    if failed:
        raise UserError(f"{len(failed)} of {len(runs)} runs failed: {', '.join(failed)}")


def _runs(arguments: Arguments) -> dict[str, Arguments]:
    """By their folders. A folder is named for its values, so a sweep that is given more of them still resumes."""
    swept = {key: values for key, value in arguments.settings.items() if (values := _swept_values(key, value))}
    launch, runs = detect(os.environ, os.isatty(0)), dict[str, Arguments]()
    default = f"runs/sweep-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    for combination in product(*swept.values()):
        run = arguments.changed(dict(zip(swept, combination, strict=True)))
        home = flatten(Composition.of(run).values()).get("run.dir")
        if not home and (launch.tasks > 1 or (launch.nodes or 1) > 1):
            raise UserError("a sweep under a launcher needs run.dir, so that all its tasks use the same folders")
        name = "_".join(f"{key}-{value}" for key, value in zip(swept, combination, strict=True)) or "run"
        plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
        plain += f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}" * (plain != name)
        folder = str(Path(str(home or default), plain))
        runs[folder] = run.changed({"run.dir": json.dumps(folder, ensure_ascii=False)})
    return runs


def _swept_values(key: str, value: str) -> list[str]:
    try:
        override = OverridesParser.create().parse_override(f"{key}={value}")
        return list(override.sweep_string_iterator()) if override.is_sweep_override() else []
    except HydraException as error:
        raise UserError(f"cannot read {key}={value}: {str(error).splitlines()[0]}") from error


def _launch(run: Arguments) -> int:
    job_file = ["--config-name", str(run.job_file)] if run.job_file else []
    command = [sys.executable, "-m", "nemo_rl", str(run.command), *job_file, *run.words]
    process = subprocess.Popen(command, preexec_fn=tie_to_parent)  # noqa: PLW1509

    def pass_on(number: int, _: object) -> None:
        signals.received.add(signal.Signals(number).name)
        if number != signal.SIGINT:  # which the terminal has sent to the run too
            process.send_signal(number)

    for number in signals.SIGNALS:
        signal.signal(number, pass_on)
    return process.wait()
