"""Every family against Hugging Face's own code, on one device and under TP2 x PP2, in and out again."""

import copy
import json
import shutil
from functools import cache

import engines
import jobs
import nemo_files
import pytest
import tiny
import torch
from dense import encode

from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.types.episode import Episode

TINY = [*tiny.FAMILIES, "llama_tied", "nemo"]
REAL = ["EleutherAI/pythia-70m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
NAMES = [*TINY, *(pytest.param(name, marks=[pytest.mark.hub, pytest.mark.exhaustive]) for name in REAL)]
MIXTURES, OVER_EXPERTS = ["qwen3_moe", "mixtral", "gpt_oss", "qwen3_5_moe_text"], {"tensor": 2, "expert": 2}
# Rows of up to 56 tokens, against windows of 5 and 6 and scalings that start from 16 positions.
PROBE = {"vocabulary": 30, "longest": 29, "completions": 24}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("families"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def paths(models, home):
    archive = nemo_files.save_nemo(home / "model.nemo", family="stablelm", tp=2, pp=2)
    return models | {"nemo": archive} | {name: name for name in REAL}


def job(path, **more):
    """One step at a rate of zero, so that every tensor passes through a checkpoint."""
    still = {"optim": {"lr": 0}, "trainer": {"max_steps": 1}, "batch": {"size": 1}, "probe": PROBE}
    return {"name": "sft", "model": path, "train": ["a b"], "eval": None, "reward_fn": None} | still | more


def step(path, **more):
    """Adam's first step is the gradient over its size plus eps, which here is close to the gradient itself."""
    optim = {"lr": 100.0, "eps": 100.0, "clip": None, "weight_decay": 0.0, "schedule": "constant"}
    one = {"optim": optim, "trainer": {"max_steps": 1}, "batch": {"size": 6}, "keep_gradients": False}
    return {"name": "sft", "model": path, "train": tiny.answered(6), "eval": None, "reward_fn": None} | one | more


@pytest.fixture(scope="module")
def sharded(paths, home):
    @cache
    def launch(real):
        names, layout = REAL if real else TINY, {"tensor": 2, "pipeline": 2}
        work = [(job(paths[name], parallel=layout), home / name) for name in names]
        work += [(step(paths[name], parallel=layout), home / f"{name}_step") for name in tiny.FAMILIES if not real]
        for name in () if real else MIXTURES:
            work.append((job(paths[name], parallel=OVER_EXPERTS), home / f"{name}_experts"))
            work.append((step(paths[name], parallel=OVER_EXPERTS), home / f"{name}_experts_step"))
        jobs.launch(work, 4, home)

    return lambda name: launch(name in REAL) or home / name


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_greedy_completions_and_the_export_are_hugging_faces(name, paths, sharded, tmp_path):
    folders = [sharded(name), tmp_path, *([sharded(f"{name}_experts")] if name in MIXTURES else [])]
    jobs.fit(job(paths[name]), tmp_path)
    model = tiny.load_model(PretrainedModel(paths[name]).folder, dtype=torch.float32)
    episodes = engines.ragged(PROBE["vocabulary"], PROBE["longest"]).episodes
    greedy = [engines.greedy(model, episode.prompt, PROBE["completions"]) for episode in episodes[::3]]
    with torch.no_grad():
        want = torch.cat([engines.logprobs(model, episode) for episode in episodes])
        tolerance = 1e-3 if name in REAL else 1e-5
        if "pythia" in name:  # whose attention logits are so large that Hugging Face's own fp32 is off by 0.004
            precise = copy.deepcopy(model).double()
            rounded, want = want, torch.cat([engines.logprobs(precise, episode) for episode in episodes])
            tolerance = 2 * (rounded - want).abs().max().item()
    for folder in folders:
        found = json.loads((folder / "probe.json").read_text())
        torch.testing.assert_close(torch.tensor(found["logprobs"]), want, atol=tolerance, rtol=0)
        assert found["greedy"] == greedy
        exported, report = tiny.load_model(folder / "export", output_loading_info=True)
        assert not any(report.values())
        assert type(exported).__name__ == exported.config.architectures[0]
        torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=0, rtol=0)
        shutil.rmtree(folder)


def assert_takes_hugging_faces_step(path, folders):
    model, rows = tiny.load_model(path).eval(), tiny.answered(6)
    episodes = [Episode.of(encode(x["prompt"]), [*encode(x["completion"]), tiny.EOS]) for x in rows]
    (-torch.cat([engines.logprobs(model, episode) for episode in episodes]).mean()).backward()
    for parameter in (x for x in model.parameters() if x.grad is not None):
        parameter.data -= parameter.grad / (1 + parameter.grad.abs() / 100)
    for folder in folders:
        found = tiny.load_model(folder / "export").state_dict()
        torch.testing.assert_close(found, model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_gradients_are_hugging_faces(name, paths, sharded, tmp_path):
    jobs.fit(step(paths[name]), tmp_path)
    assert_takes_hugging_faces_step(paths[name], [tmp_path, sharded(f"{name}_step")])


@pytest.mark.parametrize("name", MIXTURES)
def test_a_step_over_expert_ranks_is_hugging_faces_and_resumes_on_one_rank(name, paths, sharded, tmp_path):
    assert_takes_hugging_faces_step(paths[name], [resumed := sharded(f"{name}_experts_step")])
    for folder in (resumed, tmp_path):
        jobs.fit(step(paths[name], trainer={"max_steps": 2}), folder)
    torch.testing.assert_close(
        jobs.saved(resumed, 2, "/exp_avg/"), jobs.saved(tmp_path, 2, "/exp_avg/"), atol=1e-5, rtol=0
    )
