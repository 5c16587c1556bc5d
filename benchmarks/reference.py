"""The sections of the reference jobs. They need an 80 GB GPU, or `--smoke`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec

import steps
from processes import script, watch
from workloads import ROLLOUTS, TRAINING, Bench, Job


def _decode(job: Job, side: str, calls: list[list[int]]) -> list[Mapping]:
    run = job.folder / side
    return watch(script("rollouts", job, side, calls, run=run), run, lambda x: x["call"] == len(calls), job.device)


def _rate(calls: Sequence[Mapping]) -> float:
    return sum(sum(call["lengths"]) for call in calls) / sum(call["seconds"] for call in calls)


def rollouts(bench: Bench) -> Iterator[dict]:
    """A short job is timed twice and a long one once, after calls that warm up with many rows and with few."""
    for model in ("1.7B", "8B") if bench.device == "cuda" or bench.smoke else ():
        short, long = ROLLOUTS[f"{model}, short"], ROLLOUTS[f"{model}, long"]
        job, rows = bench.job(f"rollouts-{model}", long), len(long.prompts) * long.completions
        limits = [min(work.max_new_tokens, job.work.max_new_tokens) for work in (short, short, long)]
        warm_up, timed = [[8] * 8, [8] * 32, [limits[0]] * rows], [[limit] * rows for limit in limits]
        ours = _decode(job, "ours", warm_up + timed)[len(warm_up) :]
        with_lora = bench.job(f"rollouts-{model}-lora", replace(short, lora_rank=16))
        adapted, theirs = _decode(with_lora, "ours", [warm_up[-1], timed[0]])[-1:], []
        if bench.device == "cuda" and find_spec("vllm"):
            theirs = _decode(job, "vllm", warm_up + [call["lengths"] for call in ours])[len(warm_up) :]
        for name, calls in (("short", slice(2)), ("long", slice(2, None))):
            row = {"Job": f"{model}, {name}", "Ours, tokens/s": (rate := _rate(ours[calls]))}
            if theirs:
                row |= {"vLLM, tokens/s": _rate(theirs[calls]), "Ours / vLLM": rate / _rate(theirs[calls])}
            yield row | ({"With LoRA / without": _rate(adapted) / rate} if name == "short" else {})


def training(bench: Bench) -> Iterator[dict]:
    for number, (name, work) in enumerate(TRAINING.items() if bench.device == "cuda" or bench.smoke else ()):
        job = bench.job(f"training-{number}", work)
        ours = steps.measure(job, "ours")
        generation = ours["profile"].get("generation")
        row = {"Job": name, "Step, s": ours["seconds"], "Generation, s": generation}
        row |= {"Trained tokens/s of generation": generation and ours["trained_tokens"] / generation}
        row |= {"MFU, %": 100 * ours["mfu"], "Peak, GiB": ours["tensor_gib"]}
        if work.peer_rows and (peer := steps.measure(job, "peer")):
            update = ours["seconds"] - (generation or 0)
            row |= {"TRL's update, s": peer["seconds"], "TRL's / ours": peer["seconds"] / update}
            row["Gradient norm, ours / TRL's"] = f"{ours['grad_norm'] / peer['grad_norm']:.3f}"
        yield row
