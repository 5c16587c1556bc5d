"""The main section: a step of each workload, on each side."""

import statistics
from collections.abc import Sequence
from importlib.util import find_spec

from floor import needed_flop
from processes import OURS, script, settings, watch
from workloads import Job, read_rows

SIDES = ("ours", "same", "peer")  # `same` is ours with the peer's matrix library and allocator


def _peer(job: Job) -> str | None:
    if job.work.algorithm == "decode":
        return "generate"
    return "TRL" if job.work.algorithm not in ("ilql", "ppo") and find_spec("trl") else None


def measure(job: Job, side: str, overrides: Sequence[str] = ()) -> dict | None:
    """Means over the timed steps, and what the first two logged. None if the side is absent."""
    work, run, record = job.work, job.folder / side, job.folder / f"{side}-replies.jsonl"
    if side == "peer" and not _peer(job):
        return None
    if work.algorithm == "decode":
        command = script("decoding", job, side, run=run)
    elif side == "peer":
        ours = [line for path in sorted(job.folder.glob("*-replies.jsonl"))[:1] for line in read_rows(path)]
        command = script("peer", job, {line["step"]: line["replies"] for line in ours}, run=run)
    else:
        command = [*OURS, "train", *settings(job), *overrides, f"run.dir={run}"]
    env = {"BENCHMARK_REPLIES": record} | ({"NEMO_RL_ONEDNN": 0, "NEMO_RL_KEEP_HEAP": 0} if side == "same" else {})
    lines = watch(command, run, lambda line: line["step"] > work.steps, job.device, **env)
    first, second, *timed = (line for line in lines if line["step"])
    result = {"seconds": (timed[-1]["at"] - second["at"]) / len(timed), "peak_gib": timed[-1]["peak"]}
    result["profile"] = {
        key.removeprefix("time/"): statistics.mean(line.get(key, 0) for line in timed)
        for key in timed[0]
        if key.startswith("time/")
    }
    scored = [line["replies"] for line in read_rows(record) if line["step"]]  # an evaluation's have step 0
    sampled = [list(map(len, completions)) for completions in scored[2 : work.steps + 1]]
    answers = sampled or [line.get("lengths", work.answers) for line in timed]
    if all(answers):
        result["gflop"] = statistics.mean(needed_flop(work, lengths) for lengths in answers) / 1e9
    if work.algorithm == "decode":
        result |= {"greedy": first["greedy"], "longest": statistics.mean(map(max, answers))}
        result["tokens_per_second"] = statistics.mean(map(sum, answers)) / result["seconds"]
    else:
        result |= {"loss": first["train/loss"], "grad_norm": first["train/grad_norm"]}
        result["tensor_gib"] = max(line.get("memory/peak_gib", 0) for line in timed)
        result["mfu"] = statistics.mean(line.get("train/mfu", 0) for line in timed)
        result["trained_tokens"] = statistics.mean(map(sum, answers))
        result["second_loss"] = second["train/loss"]
    return result | ({"name": _peer(job)} if side == "peer" else {})
