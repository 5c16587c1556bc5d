"""Mixtures of experts: routing, its replay, the balancing loss, and expert parallelism."""

import json
import shutil

import engines
import jobs
import pytest
import tiny
import torch
from cases import case
from dense import encode
from safetensors.torch import load_file, save_file

from nemo_rl.engine.model.forward_context import Routing
from nemo_rl.engine.model.router import Router
from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Experts
from nemo_rl.models.layout import Layout
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.types.episode import Episode

BALANCING = 0.7


def routed(logits, correction=None, **shape):
    router = Router(Experts(frozenset([0]), len(logits), width=1, **shape), 1, 0, False).bfloat16()
    router.weight.data = torch.tensor(logits, dtype=torch.bfloat16)[:, None]
    if correction:
        router.correction.data = torch.tensor(correction)
    return [x[0].tolist() for x in router(torch.ones(1, 1, dtype=torch.bfloat16), Routing())]


@pytest.mark.parametrize(("normalized", "weights"), [(False, [0.610, 0.225]), (True, [0.731, 0.269])])
def test_the_weights_of_the_best_two(normalized, weights):
    assert routed([2, 1, 0, 0], per_token=2, normalized=normalized) == [[0, 1], pytest.approx(weights, abs=1e-3)]


def test_routing_biases_that_bf16_would_tie_stay_apart(models):
    assert routed([0, 0], [8.01, 8.02], per_token=1, sigmoid=True)[0] == [1]
    stage = engines.build(models["glm4_moe"], dtype=torch.bfloat16).stage
    stored = stage.spec.pretrained.tensors.read("model.layers.1.mlp.gate.e_score_correction_bias")
    assert torch.equal(stage.decoder.layers[1].mlp.router.correction, stored)


def test_training_replays_the_samplers_routes_and_counts_those_that_would_differ(models, tmp_path):
    """The second update on the same rollouts has other weights, and so other routes unless they are replayed."""
    changes = {"model": {"lora": {}, "train_router": True}, "optim": {"lr": 0.03}, "algorithm": {"epochs": 2}}
    rows = {}
    for replay in (True, False):
        job = case("grpo_experts_lora", models, **changes, trainer={"max_steps": 1})
        job["model"] |= {"lora": {}, "replay_routes": replay}
        jobs.fit(job, tmp_path / str(replay))
        rows[replay] = jobs.metrics(tmp_path / str(replay))[1]
    assert 0.01 < rows[True]["experts/route_mismatch"] <= 0.5
    assert "experts/route_mismatch" not in rows[False]
    assert rows[True]["rollout/reward"] == rows[False]["rollout/reward"]
    assert abs(rows[True]["train/grad_norm"] - rows[False]["train/grad_norm"]) > 1e-4


def balanced(models, **more):
    job = case("sft", models, trainer={"max_steps": 1}, optim={"lr": 0, "clip": 0}, batch={"size": 3}, eval=None)
    return job | {"model": {"path": models["qwen3_moe"], "balancing_weight": BALANCING}} | more


@pytest.fixture(scope="module")
def lopsided(models, tmp_path_factory):
    """Every token goes to the first two of eight experts, which one rank has."""
    folder = shutil.copytree(models["glm4_moe"], tmp_path_factory.mktemp("lopsided") / "model")
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if "correction" in name):
        tensors[name][:2] = 9
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


LEGS = [{"expert": 2, "tensor": 2}, {"expert": 2, "pipeline": 2}, {"expert": 4, "context": 2}, {"expert": 2}]
RESUMED = {"model": {"replay_routes": True}, "trainer": {"max_steps": 5}}


@pytest.fixture(scope="module")
def on_four(models, lopsided, tmp_path_factory):
    home = tmp_path_factory.mktemp("experts")
    work = {
        "ep4": balanced(models, parallel={"expert": 4}, count=True, reads=True),  # one replica has no row
        "tp2_pp2": balanced(models, parallel={"tensor": 2, "pipeline": 2, "sequence": True}),
        "cp2_ep2": balanced(models, parallel={"context": 2, "expert": 2}),
        "lopsided": case("ppo_experts", models, model={"path": lopsided}, parallel={"expert": 4}),
    }
    legs = [case("ppo_experts", models, **RESUMED, parallel=x, preempt=n) for n, x in enumerate(LEGS, 1)]
    jobs.launch([*((job, home / name) for name, job in work.items()), *((x, home / "legs") for x in legs)], 4, home)
    return home


@pytest.mark.parametrize("layout", ["ep4", "tp2_pp2", "cp2_ep2"])
def test_the_balancing_loss_is_that_of_the_real_tokens_of_the_whole_update(layout, models, on_four):
    model, logits = tiny.load_model(models["qwen3_moe"]), {}
    gates = {name: module for name, module in model.named_modules() if name.endswith("mlp.gate")}
    for name, gate in gates.items():
        gate.register_forward_hook(lambda _, __, out, name=name: logits.setdefault(name, []).append(out[0][:-1]))
    episodes = [Episode.of(encode(x["prompt"]), [*encode(x["completion"]), tiny.EOS]) for x in tiny.answered()[:3]]
    likelihood, balancing = torch.cat([engines.logprobs(model, episode) for episode in episodes]).mean(), 0
    for chances in (torch.cat(rows).softmax(1) for rows in logits.values()):
        loads = torch.bincount(chances.topk(2).indices.flatten(), minlength=4) / len(chances)
        balancing += BALANCING * 4 * (loads * chances.mean(0)).sum() / len(gates)
    (balancing - likelihood).backward()
    row, grads = jobs.metrics(on_four / layout)[-1], jobs.gradients(on_four / layout)
    assert row["experts/balancing_loss"] == pytest.approx(balancing.item(), abs=1e-5)
    assert row["train/grad_norm"] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(), rel=1e-5
    )
    for name, gate in gates.items():
        torch.testing.assert_close(grads[f"policy/{name}.weight"], gate.weight.grad, atol=1e-5, rtol=0)


def test_a_rank_holds_and_reads_a_quarter_of_the_experts_and_all_export_unchanged(models, on_four):
    stored = load_file(f"{models['qwen3_moe']}/model.safetensors")
    experts = sum(x.nbytes for name, x in stored.items() if ".experts." in name)
    whole = sum(x.nbytes for x in engines.build(models["qwen3_moe"]).stage.parameters())
    for rank in range(4):
        assert json.loads((on_four / f"ep4/bytes_{rank}.json").read_text())["weights"] == whole - 3 * experts // 4
        read = json.loads((on_four / f"ep4/reads_{rank}.json").read_text())
        assert {name.split(".")[5] for name in read if ".experts." in name} == {str(rank)}
    torch.testing.assert_close(
        jobs.tensors(PretrainedModel(str(on_four / "ep4/export")).tensors), stored, atol=0, rtol=0
    )


def test_no_rank_waits_for_ever_when_one_gets_all_the_tokens(models, lopsided, on_four, tmp_path):
    jobs.fit(case("ppo_experts", models, model={"path": lopsided}), tmp_path)
    assert jobs.metrics(tmp_path)[-1]["experts/unused"] == 0.75
    torch.testing.assert_close(jobs.saved(on_four / "lopsided", 3), jobs.saved(tmp_path, 3), atol=1e-5, rtol=0)


def test_a_run_that_replays_routes_resumes_across_expert_layouts(models, on_four, tmp_path):
    for folder in (on_four / "legs", tmp_path):
        jobs.fit(case("ppo_experts", models, **RESUMED), folder)
    torch.testing.assert_close(jobs.saved(on_four / "legs", 5), jobs.saved(tmp_path, 5), atol=1e-5, rtol=0)
    assert jobs.results(on_four / "legs") == [pytest.approx(row, abs=1e-5, rel=1e-5) for row in jobs.results(tmp_path)]


@pytest.mark.parametrize(("name", "message"), [("ppo_experts", "does not divide"), ("ppo", "has no experts")])
def test_expert_ranks_that_cannot_work_are_refused_before_weights_load(name, message, models):
    with pytest.raises(UserError, match=message):
        jobs.make(case(name, models)).check_layout(Layout(expert=3))
