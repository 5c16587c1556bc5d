"""python tests/soak.py [KILLS]

Kills a two-rank run with SIGKILL at random moments, every other time during a save, and checks
that it ends with the weights and the metrics of an unbroken run.
"""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import commands
import jobs
import tiny
import torch


def soak(home, kills):
    """Returns how many of the kills left a checkpoint half written."""
    rng, steps, torn = random.Random(0), 8 * kills + 8, 0
    model = tiny.save_model(home / "model", "gpt2")
    command = commands.training(home, model, f"trainer.max_steps={steps}", "run.save_every=2", "run.keep=1")
    folder, log = home / "run", home / "log"
    assert commands.start([*command, f"run.dir={home}/whole"], log).wait() == 0, log.read_text()
    for kill in range(kills):
        reached, process = commands.steps_logged(folder), commands.start(command, log)
        commands.wait_for(lambda: commands.steps_logged(folder) > reached)  # noqa: B023
        if kill % 2:
            commands.wait_for(lambda: any(folder.glob("checkpoints/.step_*.partial")))
        time.sleep(rng.uniform(0, 0.01 if kill % 2 else 0.25))
        os.kill(rng.choice(commands.survivors(process)), signal.SIGKILL)
        assert process.wait(60) != 0
        commands.wait_for(lambda: not commands.survivors(process), 60)  # noqa: B023
        torn += any(folder.glob("checkpoints/.step_*.partial"))
    assert commands.start(command, log).wait() == 0, log.read_text()
    torch.testing.assert_close(jobs.saved(folder, steps), jobs.saved(home / "whole", steps), atol=0, rtol=0)
    assert jobs.results(folder) == jobs.results(home / "whole")
    return torn


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 20
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{count} kills, {soak(Path(scratch), count)} of them in a save: the result equals the unbroken run's")
