"""Each side is a process that appends a line to `metrics.jsonl` for each step, and is timed from outside."""

import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from workloads import BETAS, LEARNING_RATE, Job, read_rows

HERE = Path(__file__).resolve().parent
OURS = [sys.executable, "-m", "nemo_rl"]


class Failed(Exception):
    pass


def environment(**changes: object) -> dict[str, str]:
    quiet = {"HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_OFFLINE": 1, "USE_HUB_KERNELS": "NO", "WANDB_MODE": "disabled"}
    threads = {"OMP_NUM_THREADS": 1, "MKL_NUM_THREADS": 1, "RAYON_NUM_THREADS": 1}
    return os.environ | {name: str(value) for name, value in (quiet | threads | changes).items()}


def settings(job: Job) -> list[str]:
    """Our overrides for a job. The run has spare steps, so that no timed one evaluates, saves or winds down."""
    work, folder, steps = job.work, job.folder, job.work.steps + 2 + job.work.max_staleness
    values = {f"algorithm.{name}": value for name, value in work.settings.items()} | {
        "algorithm": work.algorithm,
        "model.path": folder / "model",
        "model.num_layers_unfrozen": work.unfrozen or "null",
        "data.train": folder / "train.jsonl",
        "data.shuffle": "false",
        "batch.size": len(work.prompts),
        "optim.lr": LEARNING_RATE,
        "optim.betas": list(BETAS),
        "optim.schedule": "constant",
        "run.eval_every": steps,
        "trainer.max_steps": steps,
        "trainer.accelerator": "cpu" if job.device == "cpu" else "gpu",
        "trainer.devices": 1,
    }
    if work.completions:
        values |= {
            "algorithm.group_size": work.completions,
            "reward.fn": f"{HERE}/reward.py:alternate",
            "generation.max_new_tokens": work.max_new_tokens,
            "rollout.max_staleness": work.max_staleness,
            "generation.eval.max_new_tokens": 1,
            "data.eval": folder / "eval.jsonl",
        }
    if work.algorithm == "gkd":
        values["algorithm.teacher"] = folder / "teacher"
    if work.lora_rank:
        values |= {"model.lora.rank": work.lora_rank, "model.lora.path": folder / "adapter"}
    return [f"{key}={value}" for key, value in values.items()]


def script(name: str, *arguments: object, run: Path) -> list[str]:
    """The command that calls `main(*arguments, run)` of a module here."""
    run.with_suffix(".pickle").write_bytes(pickle.dumps((*arguments, run)))
    code = f"import pickle, sys; sys.path[0] = sys.argv[1]; import {name}; "
    code += f"{name}.main(*pickle.load(open(sys.argv[2], 'rb')))"
    return [sys.executable, "-c", code, str(HERE), str(run.with_suffix(".pickle"))]


def _gpu_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def _peak_rss(pid: int) -> int:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def watch(
    command: Sequence[str], run: Path, until: Callable[[dict], bool], device: str = "cpu", **env: object
) -> list[Mapping]:
    """Metrics up to the line that satisfies `until`, with `at`, the seconds from the launch, and `peak` in GiB.

    The process is then killed. On a GPU the peak is the most memory that the device had lost at the end of a step.
    """
    metrics, log = run / "metrics.jsonl", run.with_suffix(".log")
    if device == "cuda":
        torch.cuda.empty_cache()
    before = _gpu_bytes() if device == "cuda" else 0
    lines: list[Mapping] = []
    size = peak = 0
    with log.open("w") as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, env=environment(**env), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        while process.poll() is None:
            time.sleep(0.005)
            if not metrics.exists() or size == (size := metrics.stat().st_size):
                continue
            at = time.perf_counter() - began
            peak = max(peak, _gpu_bytes() - before if device == "cuda" else _peak_rss(process.pid))
            for line in read_rows(metrics)[len(lines) :]:
                lines.append(line | {"at": at, "peak": peak / 2**30})
                if until(line):
                    return lines
        raise Failed(f"{run.name} ended with status {process.returncode}:\n{log.read_text()[-2000:]}")
    finally:
        process.kill()
        process.wait()
