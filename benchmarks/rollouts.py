"""One side of the reference rollouts, from text to text. A model is loaded once, for all of its jobs."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import decoding
from transformers import AutoTokenizer
from workloads import Job, append_rows, step_rows

Rollout = Callable[[list[str], Sequence[int]], list[str]]  # prompts, and the most tokens for each -> completions


def ours(job: Job, run: Path) -> Rollout:
    generate = decoding.ours(job, run)
    return lambda prompts, limits: generate(prompts, max(limits), 1)


def with_vllm(job: Job, run: Path) -> Rollout:
    """With its CUDA graphs and prefix caching. It ignores EOS, so that its completions have the lengths of ours."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that its engine ends with this process
    from vllm import LLM, SamplingParams

    path = job.folder / "model"
    engine = LLM(str(path), max_model_len=max(job.work.prompts) + job.work.max_new_tokens, enable_prefix_caching=True)
    tokenizer = AutoTokenizer.from_pretrained(path)

    def rollout(prompts: list[str], limits: Sequence[int]) -> list[str]:
        sampling = [SamplingParams(max_tokens=limit, ignore_eos=True, detokenize=False) for limit in limits]
        results = engine.generate(prompts, sampling, use_tqdm=False)
        return tokenizer.batch_decode([result.outputs[0].token_ids for result in results])

    return rollout


def main(job: Job, side: str, calls: list[list[int]], run: Path) -> None:
    """Each call has other prompts, and a limit for each completion that it wants."""
    rollout = (with_vllm if side == "vllm" else ours)(job, run)
    for number, limits in enumerate(calls):
        prompts = [row["prompt"] for row in step_rows(job.work, number + 2) for _ in range(job.work.completions)]
        began = time.perf_counter()
        completions = rollout(prompts[: len(limits)], limits)
        seconds = time.perf_counter() - began
        lengths = [min(len(text.split()) + 1, limit) for text, limit in zip(completions, limits, strict=True)]
        append_rows(run / "metrics.jsonl", [{"call": number + 1, "seconds": seconds, "lengths": lengths}])
    signal.pause()  # the peak memory is read from a living process
