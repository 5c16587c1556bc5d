"""What is measured, and the model and rows that every side gets for it."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import shapes

LEARNING_RATE, BETAS = 1e-5, (0.9, 0.95)
PAIRED = ("dpo", "orpo", "reward")

# Percentiles of the tokens in 400 GSM8K questions and in answers to them, under SmolLM2's chat template.
_PERCENTILES = (1, 10, 20, 30, 40, 50, 60, 70, 80, 90, 99)
_QUESTIONS = (58, 68, 73, 77, 83, 87, 93, 98, 105, 118, 140)
_ANSWERS = (55, 74, 89, 99, 110, 121, 131, 146, 169, 199, 270)


@dataclass(frozen=True)
class Workload:
    shape: str
    algorithm: str  # or "decode"
    prompts: Sequence[int]  # the tokens of each in a step
    answers: Sequence[int] = ()  # with EOS; one for each prompt, or two
    completions: int = 0  # sampled for each prompt
    max_new_tokens: int = 0
    eos_share: float = 0
    steps: int = 2  # of full size, after a short one. The first grows the heap, and is not timed
    settings: dict = field(default_factory=dict)  # ours, under `algorithm`
    unfrozen: int | None = None
    lora_rank: int = 0
    max_staleness: int = 0
    attention: bool = False  # whether the floor counts its matmuls
    peer_rows: int = 0  # in TRL's micro-batch, if not the whole step
    padding_free: bool = False  # for TRL

    @property
    def about(self) -> str:
        def span(lengths: Sequence[int]) -> str:
            return f"{len(lengths)} x " + "-".join(map(str, sorted({min(lengths), max(lengths)})))

        sampled = f"{len(self.prompts) * self.completions} x {'up to ' * bool(self.eos_share)}{self.max_new_tokens}"
        return (
            f"{self.shape}, prompts {span(self.prompts)}, completions {span(self.answers) if self.answers else sampled}"
        )

    def shrunk(self) -> "Workload":
        prompts, answers = ([min(n, 2 + n // 8) for n in lengths] for lengths in (self.prompts, self.answers))
        return replace(self, prompts=prompts, answers=answers)

    def smoke(self) -> "Workload":
        shape = "tiny-gpt2" if "gpt2" in self.shape else "tiny-llama"
        return replace(self.shrunk().shrunk(), shape=shape, max_new_tokens=min(self.max_new_tokens, 8))


def spread(low: int, high: int, count: int) -> list[int]:
    lengths = [round(low + (high - low) * n / (count - 1)) for n in range(count)]
    return random.Random(low).sample(lengths, count)


def _like(quantiles: Sequence[int], count: int) -> list[int]:
    lengths = np.interp([100 * (n + 0.5) / count for n in range(count)], _PERCENTILES, quantiles)
    return random.Random(quantiles[0]).sample([round(length) for length in lengths], count)


def _real(shape: str, algorithm: str, rows: int, **options: object) -> Workload:
    answers = rows * (2 if algorithm in PAIRED else 1)
    return Workload(shape, algorithm, _like(_QUESTIONS, rows), _like(_ANSWERS, answers), **options)


_GPT2, _SMOL = "distilgpt2", "smollm2-135m"
_EXPERTS, _HYBRID = "experts-quarter", "hybrid-quarter"
_BETA, _NO_KL = {"beta": 0.1}, {"kl_weight": 0}
_FULL = {"q_head": "full"}  # the head that trlx has
_PPO = {"minibatches": 2, "epochs": 4, "kl_weight": 0.001}
# TRL's micro-batches are the fastest that were tried, and all gave the same losses. On a CPU small ones win, as they
# have little padding and SDPA's cost on a padding-free row grows with its square. Only SFT can go padding-free, and
# packing would change which rows share a step. KTO needs the whole step for its baseline.
WORKLOADS = {
    "cpu": {
        "ilql": Workload(_GPT2, "ilql", [1] * 16, [63] * 16, settings=_FULL),
        "ilql-ragged": Workload(_GPT2, "ilql", [1] * 16, spread(7, 63, 16), settings=_FULL),
        "ppo-top2": Workload(_GPT2, "ppo", [16] * 32, (), 1, 32, settings=_PPO, unfrozen=2),
        "ppo-full": Workload(_GPT2, "ppo", [16] * 32, (), 1, 32, settings=_PPO),
        "grpo": Workload(_GPT2, "grpo", [64] * 4, (), 8, 32, settings=_NO_KL, peer_rows=4),
        "dpo": Workload(_GPT2, "dpo", [96] * 8, spread(8, 48, 16), settings=_BETA, peer_rows=2),
        "sft": Workload(_GPT2, "sft", [1] * 16, spread(15, 127, 16), peer_rows=4, padding_free=True),
        "smol-sft": _real(_SMOL, "sft", 3, peer_rows=1),
        "smol-dpo": _real(_SMOL, "dpo", 2, settings=_BETA, peer_rows=1),
        "smol-kto": _real(_SMOL, "kto", 2, settings=_BETA),
        "smol-orpo": _real(_SMOL, "orpo", 2, settings=_BETA, peer_rows=1),
        "smol-gkd": _real(_SMOL, "gkd", 2, settings={"beta": 0.5, "student_share": 0}, peer_rows=1),
        "smol-reward": _real(_SMOL, "reward", 2, peer_rows=1),
        "smol-grpo": Workload(_SMOL, "grpo", _like(_QUESTIONS, 2), (), 4, 64, 1 / 64, settings=_NO_KL, peer_rows=1),
        "smol-long": Workload(_SMOL, "sft", [1], [2047], attention=True),
        "smol-lora": _real(_SMOL, "sft", 3, lora_rank=16, peer_rows=1),
        "experts-sft": _real(_EXPERTS, "sft", 8),
        "experts-grpo": Workload(_EXPERTS, "grpo", _like(_QUESTIONS, 2), (), 8, 64, 1 / 64, settings=_NO_KL),
        "hybrid-sft": _real(_HYBRID, "sft", 8, peer_rows=1),
        "hybrid-grpo": Workload(_HYBRID, "grpo", _like(_QUESTIONS, 2), (), 8, 64, 1 / 64, settings=_NO_KL, peer_rows=2),
        "smol-decode": Workload(_SMOL, "decode", _like(_QUESTIONS, 4), (), 4, 64, 1 / 24),
    },
    "cuda": {},  # a GPU has the reference jobs below
}


def _rollouts(shape: str, algorithm: str, max_new_tokens: int, **options: object) -> Workload:
    """One id in 1,000 is an EOS, so lengths are geometric."""
    return Workload(shape, algorithm, spread(128, 512, 32), (), 8, max_new_tokens, 0.001, **options)


# The reference jobs: what users run on one 80 GB GPU, with no setting given but these.
_SMALL, _LARGE = "qwen3-1.7b", "qwen3-8b"
ROLLOUTS = {
    "1.7B, short": _rollouts(_SMALL, "decode", 256),
    "8B, short": _rollouts(_LARGE, "decode", 256),
    "1.7B, long": _rollouts(_SMALL, "decode", 4096),
    "8B, long": _rollouts(_LARGE, "decode", 4096),
}


def _offline(shape: str, algorithm: str, answers: Sequence[int], **options: object) -> Workload:
    return Workload(shape, algorithm, [1] * len(answers), answers, steps=4, attention=True, **options)


# TRL is measured on those with `peer_rows`, which is the largest power of two that should fit.
TRAINING = {
    "SFT, 1.7B": _offline(_SMALL, "sft", spread(255, 2047, 32), peer_rows=8, padding_free=True),
    "SFT, 1.7B, 16,000 tokens": _offline(_SMALL, "sft", [15_999] * 2),
    "SFT, 1.7B, 32,000 tokens": _offline(_SMALL, "sft", [31_999]),
    "SFT, 8B, LoRA": _offline(_LARGE, "sft", spread(255, 2047, 16), lora_rank=16, peer_rows=4, padding_free=True),
    "ILQL, 1.7B": _offline(_SMALL, "ilql", spread(63, 1023, 32)),
    "ILQL, 8B, LoRA": _offline(_LARGE, "ilql", spread(63, 1023, 32), lora_rank=16),
    "DPO, 1.7B": Workload(
        _SMALL, "dpo", spread(128, 512, 32), spread(64, 512, 64), steps=4, settings=_BETA, peer_rows=8
    ),
    "PPO, 1.7B, short": Workload(_SMALL, "ppo", spread(128, 512, 64), (), 1, 256, 0.001, settings=_PPO),
    "GRPO, 1.7B, long": _rollouts(_SMALL, "grpo", 4096, peer_rows=2),
    "GRPO, 1.7B, long, 4 steps stale": _rollouts(_SMALL, "grpo", 4096, steps=4, max_staleness=4),
}


def step_rows(work: Workload, step: int) -> list[dict]:
    """The first step's rows are short: it is not timed, and is there to compare losses."""
    rng, work = random.Random(step), work.shrunk() if step == 1 else work
    answers = iter(shapes.text(rng, length - 1) for length in work.answers)
    rows = []
    for number, length in enumerate(work.prompts):
        row: dict = {"prompt": shapes.text(rng, length)}
        if work.completions:  # for the same reason, PPO's first step trains on two of its completions
            row |= {"stage": step, "scored": step > 1 or number < 2 or work.algorithm != "ppo"}
        elif work.algorithm in PAIRED:
            row |= {"chosen": next(answers), "rejected": next(answers)}
        else:
            row["completion"] = next(answers)
        marks = {"ilql": {"reward": (-1.0) ** number}, "kto": {"label": number % 2 == 0}}
        rows.append(row | marks.get(work.algorithm, {}))
    return rows


def append_rows(path: Path, rows: list[dict]) -> Path:
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def read_rows(path: Path) -> list[dict]:
    """Whole lines only, as the file may be growing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@dataclass(frozen=True)
class Job:
    """A workload's files: `model`, `train.jsonl`, `eval.jsonl`, and as it needs `teacher` and `adapter`."""

    work: Workload
    folder: Path
    device: str

    @classmethod
    def prepare(cls, work: Workload, folder: Path, device: str) -> "Job":
        base = shapes.build(work.shape, folder.parent, device, classifier=work.algorithm == "reward")
        model = shapes.derive(base, folder / "model", work.eos_share)
        if work.settings == _FULL:
            shapes.add_heads(model, 2 * shapes.config(work.shape).hidden_size)
        if work.algorithm == "gkd":
            (folder / "teacher").symlink_to(shapes.build(work.shape, folder.parent, device, seed=1))
        if work.lora_rank:
            shapes.add_adapter(model, folder / "adapter", work.lora_rank)
        append_rows(
            folder / "train.jsonl",
            [row for n in range(work.steps + 1 + work.max_staleness) for row in step_rows(work, n + 1)],
        )
        append_rows(folder / "eval.jsonl", [{"prompt": "w2.", "stage": 0, "scored": True}])
        return cls(work, folder, device)


@dataclass(frozen=True)
class Bench:
    home: Path
    device: str
    smoke: bool

    def job(self, name: str, work: Workload) -> Job:
        return Job.prepare(work.smoke() if self.smoke else work, self.home / name, self.device)
