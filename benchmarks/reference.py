"""The sections of the reference jobs. They need an 80 GB GPU, or `--smoke`."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

import steps
from workloads import ROLLOUTS, TRAINING, Bench


def rollouts(bench: Bench) -> Iterator[dict]:
    """From text to text. Each side draws its own lengths from the same distribution."""
    for number, (name, work) in enumerate(ROLLOUTS.items() if bench.device == "cuda" or bench.smoke else ()):
        job = bench.job(f"rollouts-{number}", work)
        ours = steps.measure(job, "ours")["tokens_per_second"]
        adapted = steps.measure(bench.job(f"rollouts-lora-{number}", replace(work, lora_rank=16)), "ours")
        row = {"Job": name, "Ours, tokens/s": ours, "With LoRA / without": adapted["tokens_per_second"] / ours}
        if bench.device == "cuda" and find_spec("vllm"):
            theirs = steps.measure(job, "vllm")["tokens_per_second"]
            row |= {"vLLM, tokens/s": theirs, "Ours / vLLM": ours / theirs}
        yield row


def training(bench: Bench) -> Iterator[dict]:
    for number, (name, work) in enumerate(TRAINING.items() if bench.device == "cuda" or bench.smoke else ()):
        step = steps.measure(bench.job(f"training-{number}", work), "ours")
        rate = step["gflop"] / 1e3 / step["seconds"]
        yield {"Job": name, "Step, s": step["seconds"], "TFLOP/s": rate, "Peak, GiB": step["tensor_gib"]}
