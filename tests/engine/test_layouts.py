"""In fp32 every layout gives what a plain version on Hugging Face's model gives, rollouts included."""

from functools import cache

import jobs
import pytest
import tiny
import torch
from cases import CASES, EACH_ALGORITHM, MIXTURE_CASES, case, densely

# Name: devices, the layout, and the cases that it runs.
LAYOUTS = {
    "one": (1, {}, [*CASES, *MIXTURE_CASES]),
    "dp2": (2, {}, CASES),
    "tp2": (2, {"tensor": 2}, CASES),
    "pp2": (2, {"pipeline": 2}, CASES),
    "tp2_sp": (2, {"tensor": 2, "sequence": True}, EACH_ALGORITHM),
    "pp3": (3, {"pipeline": 3}, ["ilql_frozen_recomputed", "ppo", "ppo_critic", "grpo_small_cache", "dpo", "gkd"]),
    "tp4": (4, {"tensor": 4, "sequence": True}, ["ilql_full", "ppo", "grpo_lora", "sft", "dpo", "orpo", "gkd"]),
    "tp2_pp2_dp2": (
        8,
        {"tensor": 2, "pipeline": 2, "sequence": True},
        [*EACH_ALGORITHM, "ilql_full_lora", "ppo_critic"],
    ),
    "cp2": (2, {"context": 2}, [*EACH_ALGORITHM, "ilql_one_row", "dpo_one_row", "ilql_frozen_recomputed"]),
    "cp3": (3, {"context": 3}, EACH_ALGORITHM),
    "cp2_tp2": (4, {"context": 2, "tensor": 2, "sequence": True}, EACH_ALGORITHM),
    "cp2_pp2": (4, {"context": 2, "pipeline": 2}, EACH_ALGORITHM),
    "interleaved_pp2_dp2": (4, {"pipeline": 2, "virtual_pipeline": 2}, [*EACH_ALGORITHM, "ppo_frozen", "ilql_experts"]),
    "ep2": (2, {"expert": 2}, MIXTURE_CASES),
    "ep2_cp2": (2, {"expert": 2, "context": 2}, MIXTURE_CASES),
    "ep2_dp2": (4, {"expert": 2}, MIXTURE_CASES),
    "ep2_tp2": (4, {"expert": 2, "tensor": 2, "sequence": True}, MIXTURE_CASES),
    "ep2_pp2": (4, {"expert": 2, "pipeline": 2}, MIXTURE_CASES),
}
TOLERANCE = 1e-5
pytestmark = pytest.mark.timeout(1500)  # the first test of each number of ranks waits for all of their runs


def runs():
    """Each layout always has its first case and PPO. It takes turns with the other layouts at the rest."""
    for turn, (layout, (devices, _, names)) in enumerate(LAYOUTS.items()):
        every = {1: 1, 2: 3}.get(devices, 10)
        for number, name in enumerate(names):
            usual = number == 0 or name == "ppo" or number % every == turn % every
            yield pytest.param(layout, name, marks=() if usual else pytest.mark.exhaustive)


def runs_in_bf16():
    for layout, (devices, _, names) in LAYOUTS.items():
        if devices > 1 and "ppo" in names:
            yield pytest.param(layout, "bf16", marks=() if devices == 2 else pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def expected(models):
    return cache(lambda name: densely(case(name, models)))


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory, request):
    """One launch for each number of ranks makes the runs of all the selected tests."""
    home = tmp_path_factory.mktemp("layouts")
    selected = [
        item.callspec.params
        for item in request.session.items
        if "trained" in item.fixturenames and item.path == request.path
    ]

    @cache
    def launch(devices):
        work, still = [], {"trainer": {"precision": "bf16-mixed"}, "optim": {"lr": 0}}
        for layout, name in ((x["layout"], x["name"]) for x in selected):
            count, parallel, _ = LAYOUTS[layout]
            if count == devices:
                job = case("ppo", models, **still) if name == "bf16" else case(name, models)
                work.append((job | {"parallel": parallel}, home / layout / name))
        try:
            return jobs.launch(work, devices, home)
        except AssertionError as failure:  # kept, so that the launch is not tried again for each test
            return failure

    def folder(name, layout):
        if layout == "one":
            jobs.fit(case(name, models), home / layout / name)
        elif failure := launch(LAYOUTS[layout][0]):
            raise failure
        return home / layout / name

    return folder


@pytest.mark.parametrize(("layout", "name"), list(runs()))
def test_training_equals_the_dense_version(layout, name, trained, expected):
    assert_matches(trained(name, layout), expected(name))


@pytest.mark.parametrize("name", ["ilql_full", "ilql_full_lora", "grpo_small_cache", "grpo_lora", "gkd"])
def test_the_kernels_that_only_large_models_use_give_the_same(name, models, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_rl.engine.kernels.cpu.onednn._LEAST_WEIGHTS", 0)
    monkeypatch.setattr("nemo_rl.engine.kernels.cpu.onednn._PART", 600)
    monkeypatch.setattr("nemo_rl.engine.kernels.cpu.CpuKernels.logit_tile", (512, 12))
    monkeypatch.setattr("nemo_rl.engine.kernels.cpu.blocked._PAIRS", 8)
    monkeypatch.setattr("nemo_rl.engine.kernels.cpu.blocked._QUERIES", 3)
    jobs.fit(case(name, models), tmp_path)
    assert_matches(tmp_path, expected(name))


@pytest.mark.parametrize(("layout", "name"), list(runs_in_bf16()))
def test_in_bf16_a_rate_of_zero_keeps_the_ratio_at_one(layout, name, trained):
    for row in jobs.metrics(trained(name, layout))[1:]:
        assert (row["train/ratio"], row["rollout/kl"]) == pytest.approx((1, 0), abs=1e-4)


def assert_matches(folder, want):
    for row, wanted in zip(jobs.metrics(folder)[1:], want["steps"], strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, abs=TOLERANCE, rel=TOLERANCE)
    torch.testing.assert_close(jobs.gradients(folder), want["grads"], atol=TOLERANCE, rtol=0)
    torch.testing.assert_close(jobs.saved(folder, 3, "/weight/"), want["weights"], atol=TOLERANCE, rtol=0)
    rows = [row for path in folder.glob("completions/step_3.jsonl") for row in tiny.read_jsonl(path)]
    assert [row["output"] for row in rows] == want["outputs"]
