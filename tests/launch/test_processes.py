"""Launches, signals and failures, on real processes."""

import os
import signal
import subprocess
import sys

import commands
import jobs
import pytest
import soak
from lightning_fabric.plugins.environments.lightning import find_free_network_port


@pytest.mark.parametrize(
    ("fault", "rank", "cause"),
    [
        ("raise", "1", "the reward function reward raised ZeroDivisionError"),
        ("hang", "1", "the reward function reward took more than reward.timeout=2"),
        ("die", "1", "rank 1 died"),
        ("memory", "0", "out of memory on an episode"),
    ],
)
def test_a_failure_ends_every_rank_and_shows_its_cause_once(fault, rank, cause, models, tmp_path):
    command = commands.training(tmp_path, models["gpt2"], "trainer.max_steps=9", "reward.timeout=2")
    process = commands.start(command, tmp_path / "log", FAULT=fault, FAULTY_RANK=rank)
    commands.wait_for(lambda: commands.steps_logged(tmp_path / "run") >= 1)
    assert process.wait(60) == 1
    log = (tmp_path / "log").read_text()
    assert (log.count(cause), log.count("error:"), log.count("Traceback")) == (1, 1, 0), log
    assert commands.survivors(process) == []


def test_signals_save_and_exit_with_their_codes_and_a_live_folder_is_refused(models, tmp_path):
    folder, log = tmp_path / "run", tmp_path / "log"
    command = commands.training(tmp_path, models["gpt2"], "trainer.max_steps=100000")
    for number, code in ((signal.SIGUSR1, 75), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
        reached, process = max(0, commands.steps_logged(folder)), commands.start(command, log, RANK="0")
        commands.wait_for(lambda: commands.steps_logged(folder) > reached)  # noqa: B023
        if number == signal.SIGINT:  # as a terminal sends it
            second = subprocess.run([*command, "trainer.devices=1"], capture_output=True, text=True, check=False)
            assert (second.returncode, "in use by another live job" in second.stderr) == (1, True)
            os.killpg(process.pid, number)
        else:
            os.kill(max(set(commands.survivors(process)) - {process.pid}), number)
        assert process.wait(60) == code
        assert commands.survivors(process) == []
        assert (folder / f"checkpoints/step_{commands.steps_logged(folder)}").is_dir()
    assert [row["step"] for row in jobs.metrics(folder)] == list(range(commands.steps_logged(folder) + 1))
    assert (log.read_text().count("Samples at step 0"), log.read_text().count("Stopped by")) == (1, 3)


def test_torchrun_with_a_folder_named_by_the_clock(models, tmp_path):
    command = commands.training(tmp_path, models["gpt2"], "parallel=tp2", f"run.dir={tmp_path}/runs/${{now:%S_%f}}")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={find_free_network_port()}"]
    assert commands.start([sys.executable, *torchrun, *command[1:]], tmp_path / "log").wait() == 0
    (folder,) = (tmp_path / "runs").iterdir()
    assert (folder / "export").is_dir()
    assert (tmp_path / "log").read_text().count("Samples at step 3") == 1


def test_the_other_node_ends_when_rank_zero_is_killed(models, tmp_path):
    command = commands.training(
        tmp_path, models["gpt2"], "trainer.max_steps=9", "trainer.devices=1", "trainer.num_nodes=2"
    )
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "FAULT": "die", "FAULTY_RANK": "0"}
    first, second = (commands.start(command, tmp_path / f"log{node}", NODE_RANK=node, **env) for node in "01")
    assert (first.wait(), second.wait(60)) == (-signal.SIGKILL, 1)
    assert (tmp_path / "log1").read_text().strip().startswith("error: rank 0 died")


@pytest.mark.exhaustive
def test_after_each_kind_of_fault_a_run_still_equals_the_unbroken_one(tmp_path):
    soak.soak(tmp_path, [["kill", "raise", "fill"], ["kill in a save", "damage"]])
    assert "It is set aside" in (tmp_path / "run_1.log").read_text()
