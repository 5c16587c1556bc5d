"""Runs that were begun on other defaults go on as they would have.

`fixtures/release_0_2_2` has runs which that release stopped after one step, with the losses that it gave unbroken,
and an ILQL export with the completions that it drew. They must open unchanged in every later release.
"""

import json
import shutil
from pathlib import Path

import jobs
import pytest
import tiny
import yaml
from cases import case
from runs import refusal
from transformers import AutoModelForCausalLM

import nemo_rl
from nemo_rl import cli
from nemo_rl.cli.composition import Composition

RELEASE = Path(__file__).parents[1] / "fixtures/release_0_2_2"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
pytestmark = pytest.mark.usefixtures("elsewhere")


@pytest.fixture
def release(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)


def losses(folder):
    return [row["train/loss"] for row in jobs.metrics(Path(folder)) if row["step"]]


@pytest.mark.parametrize("name", ["ilql", "ppo", "grpo", "dpo", "sft"])
def test_a_run_of_0_2_2_resumes_under_its_own_command(name, release):
    run = EXPECTED["runs"][name]
    with pytest.raises(SystemExit, match="75"):  # so that the rest resumes from what this release writes
        cli.main([*run["command"].split(), "trainer.max_time=00:00:00:00"])
    cli.main(run["command"].split())
    assert losses(name) == pytest.approx(run["losses"], rel=1e-6, abs=1e-6)


def test_a_run_of_0_2_2_resumes_through_plain_lightning(release):
    from pytorch_lightning import Trainer

    trainer = Trainer(
        strategy=nemo_rl.MegatronStrategy(run={"dir": "ilql"}), accelerator="cpu", max_steps=6, logger=False
    )
    trainer.fit(nemo_rl.ILQL("model"), nemo_rl.DataModule("rows.jsonl", batch_size=4))
    assert losses("ilql") == pytest.approx(EXPECTED["runs"]["ilql"]["losses"], rel=1e-6)


def test_a_new_key_cannot_change_a_run_that_had_none_for_it(release, capsys):
    command = [*EXPECTED["runs"]["ilql"]["command"].split(), "algorithm.td_lambda=0.9"]
    assert "algorithm.td_lambda was 0.0, and is now 0.9" in refusal(command, capsys)


def test_a_run_whose_rows_were_misread_says_so_and_still_exports(release, capsys):
    message = refusal(EXPECTED["runs"]["misread"]["command"].split(), capsys)
    assert "misread some rows" in message and "nemo-rl export checkpoint=" in message
    cli.main(["export", "checkpoint=misread", "output=kept"])
    assert not any(AutoModelForCausalLM.from_pretrained("kept", output_loading_info=True)[1].values())


def test_an_ilql_export_of_0_2_2_decodes_as_it_did_and_trains_on(release):
    generate = ["generate", "model.path=ilql_export", "prompts=rows.jsonl", "generation.max_new_tokens=12"]
    cli.main([*generate, "generation.skip_special_tokens=true", "output=out.jsonl"])
    assert [row["output"] for row in tiny.read_jsonl(Path("out.jsonl"))] == EXPECTED["export_outputs"]
    cli.main(["train", "algorithm=ilql", "model.path=ilql_export", "data.train=rows.jsonl", "run.dir=more"])
    assert json.loads(Path("more/export/nemo_rl.json").read_text())["algorithm"]["q_head"] == "full"


def test_what_a_command_leaves_out_is_the_runs_own(models):
    rows = tiny.write_jsonl(Path("rows.jsonl"), tiny.answered())
    job = ["train", "algorithm=dpo", f"model.path={models['gpt2']}", f"data.train={rows}", f"data.eval={rows}"]
    job += ["algorithm.beta=0.7", "optim.lr=1e-3", "batch.size=5", "run.seed=2", "generation.max_new_tokens=3"]
    job += ["data.system_prompt=be", "trainer.max_steps=4", "run.eval_every=3", "logger=none"]
    cli.main([*job, "run.dir=whole"])
    with pytest.raises(SystemExit, match="75"):
        cli.main([*job, "run.dir=run", "trainer.max_time=00:00:00:00"])
    cli.main(["train", "run.dir=run"])
    assert jobs.results(Path("run")) == jobs.results(Path("whole"))


def test_a_tasks_changed_preset_does_not_reach_a_stored_run(monkeypatch):
    job = ["train", "algorithm=ilql", "task=randomwalks", "run.dir=run", "trainer.max_steps=2"]
    presets = Composition._presets
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="75"):
        patch.setattr(Composition, "_presets", lambda *x: presets(*x) | {"batch": {"size": 7}})
        cli.main([*job, "trainer.max_time=00:00:00:00"])
    cli.main(job)
    assert [row["train/episodes"] for row in jobs.metrics(Path("run"))[1:]] == [7, 7]


def test_a_changed_default_of_a_class_does_not_reach_a_stored_run(models, monkeypatch):
    job = case("sft", models) | {"optim": {}}
    jobs.fit(job | {"preempt": 1}, "run")
    monkeypatch.setattr(nemo_rl.SFT, "defaults", {"optim": {"lr": 0.5}})
    jobs.fit(job, "run")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["optim"]["lr"] == 2e-5
