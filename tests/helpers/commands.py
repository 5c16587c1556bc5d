"""The command line as real processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import tiny

from nemo_rl.cli.arguments import Arguments
from nemo_rl.cli.composition import Composition


def compose(words):
    return Composition.of(Arguments.parse(["train", *words])).values()


def training(home, model, *overrides):
    """A PPO run of a tiny model, in `home/run`."""
    data = tiny.write_jsonl(home / "prompts.jsonl", [{"prompt": prompt} for prompt in tiny.prompts()])
    return [
        *(sys.executable, "-m", "nemo_rl", "train", "algorithm=ppo", f"model.path={model}", f"data.train={data}"),
        *(f"reward.fn={Path(__file__).with_name('faults.py')}:reward", f"run.dir={home}/run", "batch.size=4"),
        *("generation.max_new_tokens=6", "algorithm.epochs=1", "algorithm.minibatches=2", "optim.lr=1e-3"),
        *("trainer.accelerator=cpu", "trainer.devices=2", "logger=none", *overrides),
    ]


def start(command, log, **env):
    """In a session of its own, so that `survivors` can find every process that it starts."""
    with log.open("a") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | env,
            start_new_session=True,
        )


def survivors(process):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        found += [int(path.parent.name)] if int(session) == process.pid and state != "Z" else []
    return sorted(found)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


def steps_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_text().count("\n") - 1 if path.exists() else -1
