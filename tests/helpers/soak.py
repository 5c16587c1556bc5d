"""python tests/helpers/soak.py [RUNS]

Breaks each of many two-rank runs twice: by SIGKILL at a random moment or during a save, a reward that raises, a disk
that fills, or a damaged file. Each must end with the weights and the metrics of an unbroken run. Half
of them have rollouts that span steps.
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import commands
import jobs
import tiny
import torch

STEPS = 24
FAULTS = ("kill", "kill in a save", "raise", "fill", "damage")


def interrupt(command, folder, log, fault, rng):
    """Launches the run once, and has it fail."""
    if fault in ("raise", "fill"):
        chosen = {"FAULT": fault, "FAULTY_RANK": str(rng.randrange(2)), "FAULTY_CALL": str(rng.randint(2, 6))}
        process = commands.start(command, log, **chosen)
    else:
        reached, process = commands.steps_logged(folder), commands.start(command, log)
        commands.wait_for(lambda: commands.steps_logged(folder) > reached + 5 * (fault == "damage"))
        if fault == "kill in a save":
            commands.wait_for(lambda: any(folder.glob("checkpoints/.step_*.partial")))
        time.sleep(rng.uniform(0, 0.1 if fault == "kill" else 0.01))
        os.kill(rng.choice(commands.survivors(process)), signal.SIGKILL)
    assert process.wait(120) != 0, log.read_text()
    commands.wait_for(lambda: not commands.survivors(process), 60)
    if fault == "damage":
        newest = max(folder.glob("checkpoints/step_*"), key=lambda path: int(path.name[5:]))
        file = rng.choice(sorted(path for path in newest.rglob("*") if path.is_file()))
        data = file.read_bytes()
        file.write_bytes(rng.choice([data[: len(data) // 2], data[:-8192].ljust(len(data), b"\0")]))


def soak(home, plans, *overrides):
    """Each plan lists the faults of one run."""
    rng, model, log = random.Random(0), tiny.save_model(home / "model", "gpt2"), home / "whole.log"
    job = commands.training(home, model, f"trainer.max_steps={STEPS}", "run.save_every=2", *overrides)
    assert commands.start([*job, f"run.dir={home}/whole"], log).wait() == 0, log.read_text()
    for number, faults in enumerate(plans):
        folder, log = home / f"run_{number}", home / f"run_{number}.log"
        command = [*job, f"run.dir={folder}"]
        for fault in faults:
            interrupt(command, folder, log, fault, rng)
        assert commands.start(command, log).wait() == 0, log.read_text()
        torch.testing.assert_close(jobs.saved(folder, STEPS), jobs.saved(home / "whole", STEPS), atol=0, rtol=0)
        assert jobs.results(folder) == jobs.results(home / "whole")
        assert "Traceback" not in log.read_text(), log.read_text()


if __name__ == "__main__":
    choose = random.Random(1)
    runs = [[FAULTS[n % len(FAULTS)], choose.choice(FAULTS)] for n in range(int(sys.argv[1]) if sys.argv[1:] else 20)]
    for staleness, half in ((2, runs[1::2]), (0, runs[::2])):
        with tempfile.TemporaryDirectory() as scratch:
            soak(Path(scratch), half, f"rollout.max_staleness={staleness}")
    print(
        f"{len(runs)} of {len(runs)} runs equal the unbroken one, after {dict(Counter(x for run in runs for x in run))}"
    )
