"""Operator calls and reads by the host in one step. They decide a small model's speed on a GPU.

A CPU run cannot tell which tensors would stay on the host, so there the reads are an upper bound. A step's count is
the difference between a longer run and a shorter one, which leaves out loading, prefilling and saving.
"""

import signal
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import decoding
import torch
from processes import settings
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import Job, append_rows, step_rows

from nemo_rl import cli

_READS = ("_local_scalar_dense", "is_nonzero", "item", "nonzero", "masked_select", "equal", "_unique2")
_READS += ("unique_consecutive", "bincount")


class _Operators(TorchDispatchMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.calls, self.reads = device, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = func.overloadpacket.__name__
        masked = name == "index" and any(x is not None and x.dtype == torch.bool for x in args[1])
        self.calls += 1
        self.reads += (masked or name in _READS) and args[0].device.type == self.device
        return func(*args, **kwargs or {})


class _Copies(TorchFunctionMode):
    """The reads that call no operator of their own on a CPU."""

    def __init__(self, counts: _Operators) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        names = ("tolist", "numpy") if self._counts.device == "cpu" else ("tolist", "cpu")
        self._counts.reads += getattr(func, "__name__", "") in names and args[0].device.type == self._counts.device
        return func(*args, **kwargs or {})


def _each_step(steps: Callable[[int], object], device: str) -> tuple[float, float]:
    steps(1)  # fills whatever is made on first use
    totals = []
    for count in (2, 3):
        with _Operators(device) as counts, _Copies(counts):
            steps(count)
        totals.append(counts)
    return totals[1].calls - totals[0].calls, totals[1].reads - totals[0].reads


def _train(job: Job, side: str, steps: int) -> None:
    run = job.folder / f"{side}-{steps}"
    if side == "ours":
        cli.main(["train", *settings(job), f"trainer.max_steps={steps}", f"run.dir={run}"])
    else:
        import peer

        peer.trainer(job, run, steps).train()


def _steps(job: Job, side: str) -> Callable[[int], object]:
    if job.work.algorithm != "decode":
        return partial(_train, job, side)
    generate = (decoding.ours if side == "ours" else decoding.theirs)(job, job.folder)
    return lambda length: generate([row["prompt"] for row in step_rows(job.work, 2)], length, 1)


def main(jobs: list[Job], run: Path) -> None:
    for job in jobs:
        row: dict[str, object] = {"Step": f"{job.work.algorithm}: {job.work.about}"}
        for side in ("ours", "peer") if job.work.algorithm == "decode" or find_spec("trl") else ("ours",):
            row[f"Calls, {side}"], row[f"Host reads, {side}"] = _each_step(_steps(job, side), job.device)
        append_rows(run / "metrics.jsonl", [row])
    append_rows(run / "metrics.jsonl", [{}])
    signal.pause()
