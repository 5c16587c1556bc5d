"""The benchmark's reference jobs: planned onto one H100, and run at a sixteenth of their width and length."""

import weakref
from dataclasses import replace

import jobs
import numpy as np
import pytest
import shapes
import tiny
import torch
import workloads
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_rl.data.store import Lengths
from nemo_rl.engine import kernels
from nemo_rl.launch.devices import DEVICES
from nemo_rl.launch.machine import GIB, Machine
from nemo_rl.models import budgets
from nemo_rl.planning import layouts
from nemo_rl.planning.memory import Estimate
from nemo_rl.planning.speed import step_seconds
from nemo_rl.settings import merge

JOBS = workloads.TRAINING | {name: replace(work, algorithm="grpo") for name, work in workloads.ROLLOUTS.items()}
JOBS |= {name: replace(work, lora_rank=16) for name, work in JOBS.items() if "8b" in work.shape}
H100, SCALE = int(DEVICES["h100"].gib * GIB), 16


def job_of(work, path):
    job = {"name": work.algorithm, "model": {"path": path, "lora": {"rank": work.lora_rank}}, "eval": None}
    if not work.completions:
        return job | {"reward_fn": None}
    algorithm = work.settings | {"group_size": work.completions}
    return job | {"algorithm": algorithm, "generation": {"max_new_tokens": work.max_new_tokens}}


def planned(work, path, machine, budget=None):
    prompt, completion = np.mean(work.prompts), np.mean(work.answers or [0])
    trained = completion * len(work.answers) / len(work.prompts)
    lengths = Lengths(prompt, prompt + trained, trained, max(work.prompts) + max(work.answers or [0]))
    given = Estimate(jobs.make(job_of(work, path)), machine, layouts.DATA_PARALLEL, lengths, len(work.prompts), budget)
    return layouts.best(given, choose_layout=True)


def on_an_h100(work, folder):
    shapes.config(work.shape).save_pretrained(folder)
    return planned(work, folder, Machine("cuda", 1, 1, "bf16-mixed", H100))


@pytest.mark.parametrize("name", JOBS)
def test_it_is_planned_within_nine_tenths_of_an_h100(name, tmp_path):
    plan = on_an_h100(JOBS[name], tmp_path)
    assert plan.peak <= 0.9 * H100
    if recomputed := plan.choice.recomputed_layers:  # and with no more recomputation than it needs
        assert (
            "tokens" in name
            and not replace(plan, chosen=replace(plan.choice, recomputed_layers=recomputed - 1)).has_headroom
        )


# Seconds on one H100 with FlashAttention 2: of a whole step, or for the rollouts of their generation.
MEASURED = {
    "SFT, 1.7B": 0.94,
    "SFT, 1.7B, 16,000 tokens": 1.37,
    "SFT, 1.7B, 32,000 tokens": 2.53,
    "SFT, 8B, LoRA": 1.39,
}
MEASURED |= {"1.7B, short": 1.74, "8B, short": 3.6}


@pytest.mark.parametrize("name", MEASURED)
def test_the_estimated_time_is_within_a_fifth_of_a_measured_one(name, tmp_path):
    shapes.config(JOBS[name].shape).save_pretrained(tmp_path)
    device = DEVICES["h100"]._replace(attention=(0.14, 0.22, 0.27))
    seconds = step_seconds(planned(JOBS[name], tmp_path, Machine("cuda", 1, 1, "bf16-mixed", H100, device)))
    assert (seconds["generation"] or seconds.total()) == pytest.approx(MEASURED[name], rel=0.2)


class Allocated(TorchDispatchMode):
    """The most bytes that the tensors made under it have held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def freed(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        made = not any(output.alias_info for output in function._schema.returns)
        for storage in (x.untyped_storage() for x in tree_leaves(result) if made and isinstance(x, torch.Tensor)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)], self.now = storage.nbytes(), self.now + storage.nbytes()
                weakref.finalize(storage, self.freed, id(storage))
        self.peak = max(self.peak, self.now)
        return result


SCALED = ["ILQL, 1.7B", "GRPO, 1.7B, long"]
ALSO_SCALED = [*(name for name in JOBS if name.startswith("SFT")), "ILQL, 8B, LoRA", "1.7B, short"]


@pytest.mark.parametrize("name", [*SCALED, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ALSO_SCALED)])
def test_the_plan_is_within_15_percent_of_what_it_allocates_when_scaled_down(name, tmp_path, monkeypatch):
    """Weights, activations and logits all shrink by the square of the scale."""
    work, choice, full = JOBS[name], on_an_h100(JOBS[name], tmp_path / "full").choice, shapes.config(JOBS[name].shape)
    sizes = {key: getattr(full, key) // SCALE for key in ("vocab_size", "hidden_size", "intermediate_size", "head_dim")}
    sizes |= {key: getattr(full, key) for key in ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")}
    path = tiny.save_model(
        tmp_path / "model", "qwen3", **sizes, tie_word_embeddings=full.tie_word_embeddings, max_position_embeddings=4096
    )
    prompts, answers = ([-(-n // SCALE) for n in lengths] for lengths in (work.prompts, work.answers))
    work = replace(work, prompts=prompts[:4] if work.max_new_tokens > 256 else prompts, answers=answers)
    work = replace(work, max_new_tokens=work.max_new_tokens // SCALE, lora_rank=work.lora_rank // SCALE)
    rng = np.random.default_rng(0)
    rows = [{"prompt": "".join(rng.choice(list("abcdefgh"), length))} for length in work.prompts]
    for number, length in enumerate(work.answers):
        rows[number] |= {"completion": "z" * (length - 1), "reward": number}
    monkeypatch.setattr(budgets, "CHUNK_BYTES", budgets.CHUNK_BYTES // SCALE**2)
    monkeypatch.setitem(budgets.KEPT_BYTES, "cpu", kept := budgets.KEPT_BYTES["cuda"] // SCALE**2)
    monkeypatch.setattr(kernels.on(torch.device("cpu")), "kept_logit_bytes", kept)
    job = job_of(work, path) | {"train": rows, "batch": {"size": len(rows), "max_tokens": choice.max_tokens // SCALE}}
    job = merge(
        job,
        {"model": {"recompute": choice.recomputed_layers}, "trainer": {"max_steps": 1}, "data": {"eval_replies": 1}},
    )
    job = merge(job, {"generation": {"eos_ids": list(range(99, 99 + int(work.eos_share * full.vocab_size)))}})
    plans, best = [], layouts.best
    monkeypatch.setattr(layouts, "best", lambda *arguments: plans.append(best(*arguments)) or plans[-1])
    with Allocated() as allocated:
        jobs.fit(job | {"keep_gradients": False}, tmp_path / "run")
    (parts,) = plans[0].stages
    want = parts.total() - min(parts["activations"], parts["cache"]) - parts["runtime"]
    assert want == pytest.approx(allocated.peak, rel=0.15)
