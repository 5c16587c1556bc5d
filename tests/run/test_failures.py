"""No failure loses trained work or a user's files, and exit code 0 means a sound model."""

import errno
import json
import math
import shutil
from pathlib import Path

import commands
import jobs
import pytest
import tiny
import torch
from cases import case
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from runs import command, contents, kept, refusal
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import nemo_rl
from nemo_rl import cli
from nemo_rl.errors import UserError

pytestmark = pytest.mark.usefixtures("elsewhere")
RUN = Path("run")


def failing_at(call):
    calls = []

    def vowels(outputs):
        calls.append(None)
        return tiny.vowels(outputs) if len(calls) != call else 1 / 0

    return vowels


@pytest.mark.parametrize(
    ("call", "saved"), [(4, "step_2"), (3, "step_1"), (5, "step_3")], ids=["in a step", "after one", "last evaluation"]
)
def test_a_failing_reward_loses_no_step(call, saved, models):
    jobs.fit(job := case("ppo", models), "whole")
    job |= {"report": True}
    with pytest.raises(UserError, match="ZeroDivisionError"):
        jobs.fit(job | {"reward_fn": failing_at(call)}, RUN)
    assert kept(RUN) == [saved] and "ZeroDivisionError" in (RUN / "report.html").read_text()
    jobs.fit(job, RUN)
    assert jobs.results(RUN) == jobs.results(Path("whole")) and "Failed" not in (RUN / "report.html").read_text()
    torch.testing.assert_close(load_file(RUN / "export/model.safetensors"), load_file("whole/export/model.safetensors"))


def test_an_evaluation_that_fails_between_checkpoints_is_made_on_the_resume(models):
    jobs.fit(job := case("sft", models, run={"eval_every": 1}), "whole")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        jobs.fit(job | {"reward_fn": failing_at(3)}, RUN)
    assert kept(RUN)[-1] == "step_2"
    jobs.fit(job, RUN)
    assert jobs.results(RUN) == jobs.results(Path("whole"))


def test_a_reward_that_fails_on_one_rank_is_saved_by_all(models, tmp_path):
    job = commands.training(tmp_path, models["gpt2"], "trainer.max_steps=9", "parallel=tp2")
    assert commands.start(job, tmp_path / "log", FAULT="raise").wait() == 1
    assert kept(RUN) == ["step_1"] and "ZeroDivisionError" in (RUN / "report.html").read_text()


def test_ppo_learns_the_same_with_a_constant_added_to_every_reward(models):
    job = case("ppo", models) | {"algorithm": {"head_width": 12}}
    for name, shift in (("plain", 0), ("shifted", 50)):
        jobs.fit(job | {"reward_fn": lambda outputs: [x + shift for x in tiny.vowels(outputs)]}, name)  # noqa: B023
    torch.testing.assert_close(jobs.saved(Path("shifted"), 3), jobs.saved(Path("plain"), 3), atol=1e-5, rtol=0)


def flat_job(models, name, steps):
    job = case("rloo", models, name=name, train=tiny.prompts(32), batch={"size": 32}, trainer={"max_steps": steps})
    return job | {"algorithm": {"group_size": 2}, "report": True, "reward_fn": lambda outputs: [1] * len(outputs)}


def test_a_short_run_with_no_signal_says_so(models, capsys):
    jobs.fit(flat_job(models, "grpo", 3), RUN)
    assert "had no signal" in capsys.readouterr().out and "had no signal" in (RUN / "report.html").read_text()


@pytest.mark.parametrize(("name", "steps", "reached"), [("grpo", 8, 7), ("ppo", 99, 7)])
def test_a_run_with_no_signal_says_so_at_once_and_stops_after_256_prompts(name, steps, reached, models, capsys):
    job = flat_job(models, name, steps)
    with pytest.raises(UserError, match="had no signal to learn from"):
        jobs.fit(job, RUN)
    assert "got the same reward at step 1" in capsys.readouterr().out
    assert jobs.metrics(RUN)[-1]["step"] == reached and not (RUN / "export").exists()
    assert "had no signal" in (RUN / "report.html").read_text()
    jobs.fit(job | {"reward_fn": lambda outputs: tiny.vowels(outputs), "trainer": {"max_steps": 9}}, RUN)  # noqa: PLW0108
    assert (RUN / "export").exists()


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward", "ilql"])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_model_that_has_diverged_is_not_exported(algorithm, steps, models, capsys):
    job = command(models, algorithm, f"trainer.max_steps={steps}")
    assert "has diverged" in refusal([*job, "optim.lr=1e12"], capsys)
    assert not (RUN / "export").exists() and "has diverged" in (RUN / "report.html").read_text()
    cli.main(job)
    assert (RUN / "export").exists()


def test_divergence_keeps_the_last_good_checkpoint_and_the_advice_can_be_followed(models):
    class Explode(Callback):
        def on_train_batch_start(self, trainer, algorithm, *_):
            if algorithm.step == 5:
                algorithm.optim = algorithm.optim.model_copy(update={"lr": 1e12})

    job = case("sft", models, run={"save_every": 1}, trainer={"max_steps": 9})
    with pytest.raises(UserError, match=r"Lower optim\.lr, and the same command goes on from step 4"):
        jobs.fit(job, RUN, callbacks=[Explode()])
    assert kept(RUN) == ["step_3", "step_4"]
    with pytest.raises(UserError, match=r"optim\.eps was"):
        jobs.fit(job | {"optim": {"eps": 0.5}}, RUN)
    jobs.fit(job | {"optim": {"lr": 1e-5}}, RUN)
    assert all(math.isfinite(row["train/loss"]) for row in jobs.metrics(RUN)[1:]) and (RUN / "export").exists()
    assert jobs.metrics(RUN)[5]["train/lr"] < 1e-5


def test_a_loss_that_rises_far_is_named_in_the_report(models, capsys, monkeypatch):
    def rising(self, batch, output):
        return batch.token_mean(5 * (self.step - 1) - output["logprobs"]), {}

    monkeypatch.setattr(nemo_rl.SFT, "loss", rising)
    cli.main(command(models, "sft", "trainer.max_steps=4"))
    assert "may have diverged" in capsys.readouterr().out and "may have diverged" in (RUN / "report.html").read_text()


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "run.json", "checkpoints/mine.pt", "report.html"])
def test_a_folder_with_the_users_own_files_is_refused_untouched(name, models, capsys):
    (RUN / name).parent.mkdir(parents=True)
    (RUN / name).write_text("{}")
    for verb in ("plan", "train"):
        assert "that no run made" in refusal([verb, *command(models)[1:]], capsys)
    assert contents(RUN) == {RUN / name: b"{}"}


def test_the_users_files_outlive_a_continued_run(models):
    RUN.mkdir()
    (RUN / "slurm.out").write_text("mine")
    cli.main(job := command(models, "sft", "run.keep=1", "data.holdout=0.2"))
    mine = [
        "export/README.md",
        "export/gguf/a.gguf",
        ".mine.partial/a",
        "completions/step_best.jsonl",
        "checkpoints/step_3/a",
    ]
    for name in mine:
        (RUN / name).parent.mkdir(exist_ok=True)
        (RUN / name).write_text("mine")
    before = load_file(RUN / "export/model.safetensors")["transformer.wte.weight"].clone()
    cli.main([*job, "trainer.max_steps=6"])
    assert {(RUN / name).read_text() for name in [*mine, "slurm.out"]} == {"mine"}
    assert not torch.equal(before, load_file(RUN / "export/model.safetensors")["transformer.wte.weight"])


class ReplaceBase(Callback):
    def __init__(self, change):
        self.change = change

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 1:
            self.change()


def test_an_adapter_is_not_merged_onto_a_base_that_has_changed(models):
    job = case("sft", models, model={"path": shutil.copytree(models["llama"], "base"), "lora": {"rank": 2}})
    with pytest.raises(UserError, match="base is not the base model"):
        jobs.fit(job, RUN, callbacks=[ReplaceBase(lambda: tiny.save_model(Path("base"), "llama", seed=5))])
    assert not (RUN / "export").exists()
    cli.main(["export", "checkpoint=run", "output=kept", f"model.path={models['llama']}"])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_full_fine_tune_exports_with_its_base_gone(precision, models):
    job = case(
        "sft", models, model={"path": shutil.copytree(models["llama"], "base")}, trainer={"precision": precision}
    )
    jobs.fit(job, RUN, callbacks=[ReplaceBase(lambda: shutil.rmtree("base"))])
    trained = jobs.saved(RUN, 3, "/weight/")
    shutil.move(RUN / "checkpoints/step_3", "alone")
    cli.main(["export", "checkpoint=alone", "output=again"])
    for folder in (RUN / "export", Path("again")):
        weights = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        torch.testing.assert_close({f"policy/weight/{name}": x for name, x in weights.items()}, trained, atol=0, rtol=0)
        assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(("lr", "dtype"), [(1e-6, torch.float32), (1e-2, torch.bfloat16)])
def test_an_export_is_fp32_where_bf16_would_lose_the_change(lr, dtype, models, capsys):
    jobs.fit(case("dpo", models, optim={"lr": lr}, trainer={"precision": "bf16-mixed"}), RUN)
    assert {x.dtype for x in load_file(RUN / "export/model.safetensors").values()} == {dtype}
    assert ("bf16 would keep only" in capsys.readouterr().out) == (dtype == torch.float32)
    cli.main(["export", "checkpoint=run", "output=half", "dtype=float16"])
    assert {x.dtype for x in load_file("half/model.safetensors").values()} == {torch.float16}
    assert json.loads(Path("half/config.json").read_text())["dtype"] == "float16"


@pytest.mark.parametrize("name", ["rank_0_0.safetensors", "state.json", "model/tokenizer.json"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(name, models, capsys):
    job = case("sft", models, run={"save_every": 1}, trainer={"max_steps": 5})
    jobs.fit(job, "whole")
    jobs.fit(job | {"preempt": 3}, RUN)
    path = RUN / "checkpoints/step_3" / name
    path.write_bytes(path.read_bytes()[:-8192].ljust(path.stat().st_size, b"\0"))
    assert "not a whole checkpoint" in refusal(["export", "checkpoint=run", "output=no"], capsys)
    jobs.fit(job, RUN)
    assert "resuming from step 2" in capsys.readouterr().out and kept(RUN) == ["damaged_1_step_3", "step_4", "step_5"]
    torch.testing.assert_close(jobs.saved(RUN, 5), jobs.saved(Path("whole"), 5), atol=0, rtol=0)


def test_the_best_loss_is_the_lowest(models):
    jobs.fit(case("sft", models, eval=tiny.answered(), run={"best": "eval/loss", "eval_every": 1, "keep": 1}), RUN)
    lowest = min(jobs.metrics(RUN)[1:], key=lambda row: row["eval/loss"])["step"]
    assert (lowest, kept(RUN)) == (3, ["step_3"])
    assert json.loads((RUN / "checkpoints/step_3/state.json").read_text())["run"]["best"]["step"] == 3


def test_another_reward_model_at_the_same_path_is_refused(models):
    job = case("rloo", models) | {"reward": {"model": shutil.copytree(models["scorer"], "scorer")}}
    jobs.fit(job | {"preempt": 1}, RUN)
    tiny.save_model(Path("scorer"), "qwen3", seed=9, classifier=True, max_position_embeddings=128)
    with pytest.raises(UserError, match=r"the reward model \(reward\.model\) differs"):
        jobs.fit(job, RUN)


@pytest.mark.parametrize(
    "change", [{"init_lora_weights": "pissa_niter_4"}, {"init_lora_weights": "olora"}, {"use_dora": True}]
)
def test_an_adapter_that_peft_applies_differently_is_refused_by_name(change, models, capsys):
    config = Path(shutil.copytree(models["gpt2_adapter"], "adapter"), "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert next(iter(change)) in refusal(command(models, "sft", "model.lora.rank=3", "model.lora.path=adapter"), capsys)


def test_a_column_of_any_width_reaches_the_loss_whole(models):
    class Wide(nemo_rl.SFT):
        def prepare(self, batch):
            return batch.add(wide=torch.ones(len(batch), 40), same=torch.ones(batch.mask.shape))

        def loss(self, batch, output):
            assert batch["wide"].shape[1] == 40 and batch["same"].shape == output["logprobs"].shape
            return super().loss(batch, output)[0], {"sum": batch.row_mean(batch["wide"].sum(1))}

    nemo_rl.train(models["gpt2"], samples=tiny.answered(), algorithm=Wide, batch={"max_tokens": 5}, run={"dir": RUN})
    assert jobs.metrics(RUN)[0]["train/sum"] == pytest.approx(40)


@pytest.mark.parametrize("options", [{"every_n_train_steps": 1}, {"save_top_k": -1}, {"save_last": True}])
def test_a_model_checkpoint_is_refused(options, models):
    trainer = Trainer(strategy=nemo_rl.MegatronStrategy(), accelerator="cpu", callbacks=[ModelCheckpoint(**options)])
    with pytest.raises(UserError, match="ModelCheckpoint cannot save"):
        trainer.fit(nemo_rl.SFT(models["gpt2"]), nemo_rl.DataModule(tiny.answered()))


def test_a_full_disk_between_checkpoints_is_named(models, capsys, monkeypatch):
    def append(folder, step, metrics):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("nemo_rl.run.folder.RunFolder.append", append)
        message = refusal(command(models), capsys)
    assert "error: the disk is full" in message and "Traceback" not in message
    cli.main(command(models))
    assert [row["step"] for row in jobs.metrics(RUN)] == [1, 2, 3]


def test_half_a_character_in_a_row_or_a_table_is_no_crash(models):
    def noting(outputs, note, log_extra):
        log_extra("note", note)
        return tiny.vowels(outputs)

    rows = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "a", "note": "\ud83d"}])
    jobs.fit(case("rloo", models, train=rows, eval=rows, reward_fn=noting), RUN)
    assert tiny.read_jsonl(RUN / "completions/step_3.jsonl")[0]["note"] == "\ud83d"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sft model.path={heads}", "its heads are not this algorithm's"),
        ("grpo reward.fn=mine.py:score", "takes 'solution', but there are only"),
        ("sft reward.metric_fn=mine.py:score", "takes 'solution', but there are only"),
        ("reward judge.fn=mine.py:score", "a win rate needs completions"),
        ("sft run.dir=used optim.lr=1", "optim.lr was 2e-05, and is now 1"),
    ],
)
def test_plan_refuses_what_train_would(arguments, message, models, capsys):
    Path("mine.py").write_text("def score(outputs, solution): ...")
    if "used" in arguments:
        cli.main(command(models, "sft", "run.dir=used"))
    job = command(models, *arguments.format(heads=models["gpt2_heads"]).split())
    assert message in refusal(["plan", *job[1:]], capsys) and message in refusal(job, capsys)
