"""Checkpoints, and resuming under any layout."""

import json
import random
import resource
import shutil
import signal
from functools import cache
from pathlib import Path

import commands
import jobs
import pytest
import tiny
import torch
from cases import case
from jobs import results
from pytorch_lightning import Callback
from runs import contents, kept
from safetensors.torch import load_file

from nemo_rl import storage
from nemo_rl.errors import UserError

NAMES = ["ilql", "ilql_full", "ilql_full_lora", "ppo", "ppo_lora_top", "ppo_critic"]
NAMES += ["sft", "reward", "dpo", "ipo_lora", "cpo", "simpo", "orpo", "kto", "gkd"]
SHUFFLED = {"data": {"shuffle": True}, "trainer": {"max_steps": 5}}  # an epoch has two or three steps


@pytest.fixture(scope="module")
def unbroken(models, tmp_path_factory):
    @cache
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        jobs.fit(case(name, models, **SHUFFLED), folder)
        return folder

    return run


@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_run_is_exactly_the_unbroken_one(name, models, unbroken, tmp_path):
    for preempt in (1, 3, None):  # within an epoch, and at its end
        jobs.fit(case(name, models, **SHUFFLED, preempt=preempt), tmp_path)
        assert (tmp_path / "export").exists() == (preempt is None)
    torch.testing.assert_close(jobs.saved(tmp_path, 5), jobs.saved(unbroken(name), 5), atol=0, rtol=0)
    assert results(tmp_path) == results(unbroken(name))


@pytest.mark.parametrize("name", ["ilql_full", "ppo_lora_top"])
def test_bf16_resumes_exactly(name, models, tmp_path):
    for folder, preempt in (("whole", None), ("broken", 1), ("broken", None)):
        jobs.fit(case(name, models, trainer={"precision": "bf16-mixed"}, preempt=preempt), tmp_path / folder)
    torch.testing.assert_close(jobs.saved(tmp_path / "broken", 3), jobs.saved(tmp_path / "whole", 3), atol=0, rtol=0)


def test_each_step_under_another_layout_and_exactly_under_the_same(models, unbroken, tmp_path):
    """Each leg ends with a signal to one rank alone, in its backward pass."""
    layouts = [{"pipeline": 2}, {"tensor": 2, "sequence": True}, {}]
    work = [
        (case(name, models, **SHUFFLED, parallel=parallel, preempt=step), tmp_path / name)
        for step, parallel in enumerate(layouts, 2)
        for name in NAMES
    ]
    same = case("ppo", models, trainer={"precision": "bf16-mixed"})
    work += [(same, tmp_path / "whole"), (same | {"preempt": 1}, tmp_path / "broken"), (same, tmp_path / "broken")]
    for name in NAMES:
        jobs.fit(case(name, models, **SHUFFLED, preempt=1), tmp_path / name)
    jobs.launch(work, 2, tmp_path)
    torch.testing.assert_close(jobs.saved(tmp_path / "broken", 3), jobs.saved(tmp_path / "whole", 3), atol=0, rtol=0)
    for name in NAMES:
        assert kept(tmp_path / name) == ["step_3", "step_4"]
        jobs.fit(case(name, models, **SHUFFLED), tmp_path / name)
        torch.testing.assert_close(jobs.saved(tmp_path / name, 5), jobs.saved(unbroken(name), 5), atol=1e-5, rtol=0)
        assert results(tmp_path / name) == [pytest.approx(row, abs=1e-5, rel=1e-5) for row in results(unbroken(name))]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("32-true", torch.float32)])
def test_the_trainers_precision_is_the_models_and_the_exports(precision, dtype, models, tmp_path):
    algorithm = jobs.fit(case("ppo", models, trainer={"precision": precision}, optim={"lr": 0}), tmp_path)
    assert {parameter.dtype for parameter in algorithm.policy.stage.parameters()} == {dtype}
    assert {x.dtype for x in load_file(tmp_path / "export/model.safetensors").values()} == {dtype}
    assert [row["train/ratio"] for row in jobs.metrics(tmp_path)[1:]] == pytest.approx([1] * 3, abs=1e-4)


def test_a_reward_that_uses_global_randomness_resumes_exactly(models, tmp_path):
    job = case("rloo", models, reward_fn=lambda outputs: [random.random() + torch.rand(()).item() for _ in outputs])
    for folder, preempt in (("whole", None), ("broken", 2), ("broken", None)):
        jobs.fit(job | {"preempt": preempt}, tmp_path / folder)
    assert results(tmp_path / "whole") == results(tmp_path / "broken")


def test_a_finished_run_does_nothing_and_more_steps_continue_it(models, tmp_path):
    jobs.fit(case("ilql_full", models), tmp_path)
    before = contents(tmp_path)
    for steps in (3, 2):
        jobs.fit(case("ilql_full", models, trainer={"max_steps": steps}), tmp_path)
        assert contents(tmp_path) == before
    jobs.fit(case("ilql_full", models, trainer={"max_steps": -1, "max_epochs": 2}), tmp_path)
    assert [row["step"] for row in jobs.metrics(tmp_path)] == list(range(7))
    assert json.loads((tmp_path / "export/nemo_rl.json").read_text())["step"] == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": tiny.prompts()[::-1]}, r"the training data \(data.train"),
        ({"name": "grpo"}, "algorithm was RLOO, and is now GRPO"),
        ({"algorithm": {"clip": 0.3}}, "algorithm.clip was 0.05, and is now 0.3"),
        ({"batch": {"size": 2}}, "batch.size"),
        ({"run": {"seed": 1}}, "run.seed"),
        ({"generation": {"top_k": 3}}, "generation.top_k"),
        ({"reward_fn": lambda outputs: []}, "reward was"),
        ({"model": "other"}, r"the base model \(model.path"),
    ],
)
def test_another_run_is_refused_by_name_and_touches_nothing(change, message, models, tmp_path):
    folder = tmp_path / "run"
    jobs.fit(case("rloo", models, preempt=1), folder)
    before = contents(folder)
    if "model" in change:
        change = {"model": {"path": tiny.save_model(tmp_path / "model", "gpt2", seed=1)}}
    with pytest.raises(UserError, match=message):
        jobs.fit(case("rloo", models, **change), folder)
    assert contents(folder) == before


def test_results_with_no_checkpoint_are_not_overwritten(models, tmp_path):
    jobs.fit(case("rloo", models), tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint to resume"):
        jobs.fit(case("rloo", models), tmp_path)


@pytest.mark.parametrize(("damage", "message"), [("cut", "not a whole checkpoint"), ("newer", "format 3")])
def test_a_checkpoint_that_cannot_be_read_is_named(damage, message, models, tmp_path):
    jobs.fit(case("rloo", models, preempt=1), tmp_path)
    (shard,), state = (tmp_path.glob("checkpoints/step_1/*.safetensors"), tmp_path / "checkpoints/step_1/state.json")
    if damage == "cut":
        shard.write_bytes(shard.read_bytes()[:-9])
    else:
        state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 3}))
    with pytest.raises(UserError, match=message):
        jobs.fit(case("rloo", models), tmp_path)


class Killed(BaseException):
    pass


def kill():
    raise Killed


def test_dying_in_the_second_save_resumes_from_the_first(models, unbroken, tmp_path, monkeypatch):
    job, publish = case("ppo", models, **SHUFFLED, run={"keep": 1, "save_every": 2}), storage.publish
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(storage, "publish", lambda path, **x: kill() if path.name == "step_4" else publish(path, **x))
        jobs.fit(job, tmp_path)
    assert kept(tmp_path) == [".step_4.partial", "step_2"]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tra')
    jobs.fit(job, tmp_path)
    assert (kept(tmp_path), results(tmp_path)) == (["step_5"], results(unbroken("ppo")))


def test_a_full_disk_leaves_the_last_checkpoint_whole(models, unbroken, tmp_path):
    job, limits = (
        case("ppo", models, **SHUFFLED, run={"keep": 1, "save_every": 1}),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )

    class Fill(Callback):
        def on_train_batch_end(self, *_):
            commands.wait_for((tmp_path / "checkpoints/step_1").is_dir)  # which is written in the background
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    with pytest.raises(UserError, match=r"cannot write the checkpoint .*step_2"):
        try:
            jobs.fit(job, tmp_path, callbacks=[Fill()])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert kept(tmp_path) == ["step_1"]
    jobs.fit(job, tmp_path)
    assert results(tmp_path) == results(unbroken("ppo"))


def test_the_best_checkpoint_outlives_pruning_and_a_resume(models, tmp_path):
    job = case("ilql_full", models, **SHUFFLED, run={"keep": 1, "best": "train/lr"})
    for preempt in (3, None):
        jobs.fit(job | {"preempt": preempt}, tmp_path)
    assert kept(tmp_path) == ["step_1", "step_5"]


def test_a_timer_saves_and_the_time_limit_stops(models, tmp_path):
    jobs.fit(case("rloo", models, run={"save_minutes": 1e-9, "keep": 9}), tmp_path / "timer")
    assert kept(tmp_path / "timer") == ["step_1", "step_2", "step_3"]
    jobs.fit(case("rloo", models, preempt=9, trainer={"max_time": "00:00:00:00"}), tmp_path / "limit")
    assert kept(tmp_path / "limit") == ["step_1"]


def test_steps_that_are_not_finite_are_skipped_and_several_stop_the_run(models, tmp_path):
    class Poison(Callback):
        def on_train_batch_start(self, trainer, algorithm, *_):
            algorithm.state["reward_std"] = 1.0 if algorithm.step in (1, 3) else float("nan")

    with pytest.raises(UserError, match="stopped at step 6: in 3 steps in a row"):
        jobs.fit(case("ilql_full", models, trainer={"max_steps": 9}), tmp_path, callbacks=[Poison()])
    rows = [(row["train/skipped"], row["train/loss"] is None) for row in jobs.metrics(tmp_path)[1:]]
    assert rows == [(0, False), (1, True), (0, False), (1, True), (1, True)]


def test_a_checkpoint_of_format_1_resumes_to_the_stored_result(tmp_path):
    """Two ranks wrote it, with tensor parallelism. Every later release must pass this with the files unchanged."""
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", tmp_path / "stored")
    job = json.loads((stored / "job.json").read_text())
    job["model"]["path"] = str(stored / "model")
    jobs.fit(job, stored / "run")
    want = load_file(stored / "weights_at_step_3.safetensors")
    torch.testing.assert_close(jobs.saved(stored / "run", 3, "/weight/"), want, atol=1e-5, rtol=0)
