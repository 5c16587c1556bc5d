"""The command line, the shipped configs, and the one-call door."""

import re
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import tiny
from commands import compose
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nemo_rl
from nemo_rl import cli, console
from nemo_rl.algorithms.settings import ALGORITHMS, BY_CLASS
from nemo_rl.cli.config import parse
from nemo_rl.cli.job import Job
from nemo_rl.tasks import arithmetic, randomwalks

pytestmark = pytest.mark.usefixtures("elsewhere")
ROOT = Path(__file__).parents[2]
WALKS = ["train", "algorithm=ilql", "task=randomwalks"]


def names(group):
    return [path.stem for path in (ROOT / "conf" / group).glob("*.yaml")]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("task", names("task"))
def test_every_algorithm_parses_with_every_task(algorithm, task):
    teacher = ["algorithm.teacher=other"] * (algorithm == "gkd")
    kind, config = parse(compose([f"algorithm={algorithm}", f"task={task}", *teacher]))
    assert (kind.__name__.lower(), config.task) == (algorithm.replace("_", ""), task)


@pytest.mark.parametrize("layout", names("parallel"))
def test_every_layout_parses_and_is_what_its_name_says(layout):
    parallel = parse(compose([*WALKS[1:], f"parallel={layout}"]))[1].parallel
    for short, size in re.findall(r"(tp|pp)(\d)", layout):
        assert {"tp": parallel.tensor, "pp": parallel.pipeline}[short] == int(size)
    assert 64 % (parallel.tensor * parallel.pipeline) == 0 or layout == "pp3"


def test_a_plus_changes_nothing_and_overrides_beat_presets():
    plain, plussed = (compose([*WALKS[1:], f"{plus}trainer.devices=8", f"{plus}batch.size=3"]) for plus in ("", "+"))
    assert plain == plussed
    assert (plain["trainer"]["devices"], plain["batch"]["size"]) == (8, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+trainer.device=8", "unknown setting trainer.device. Did you mean trainer.devices?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("reward.model=./nowhere", "reward.model=./nowhere: no such folder"),
        ("model.lora.rank=2 model.lora.path=nowhere", "is not the folder of a PEFT LoRA adapter"),
        ("optimm.lr=1", "Did you mean optim.lr?"),
        ("algorithm.bta=1", "Did you mean algorithm.beta?"),
        ("generation.eval.topk=1", "Did you mean generation.eval.top_k?"),
        ("optim.lr=-1", "optim.lr=-1"),
        ("optim.lr=nan", "optim.lr=nan"),
        ("optim=3", "optim is a group"),
        ("batch.size=many", "batch.size='many'"),
        ("parallel=tp2pp2", "tp2_pp2"),
        ("algorithm=dqn", "gspo, ilql"),
        ("parallel=tp2_pp2 trainer.devices=6", "multiple of 4 devices, but trainer.devices=6"),
        (
            "parallel.tensor=5 trainer.devices=5",
            "12 attention heads and 384 MLP units. Use one of 1, 2, 3, 4, 6, 8, 12",
        ),
        ("parallel.pipeline=5 trainer.devices=5", "4 layers"),
        ("trainer.precision=16-mixed", "'bf16-mixed' or '32-true'"),
        ("trainer.max_time=soon", "DD:HH:MM:SS"),
        ("trainer.accelerator=hpu", "Intel's Gaudi software"),
        ("trainer.accelerator=gpu trainer.devices=99", "trainer.devices=99, but this process sees"),
        ("model.attention=flash trainer.accelerator=cpu", "model.attention=auto"),
        ("model.path=./nowhere", "no such file or folder"),
        ("data.train=nowhere.jsonl", "no such file"),
        ("reward.fn=nowhere.py:f", "cannot import nowhere.py"),
        ("reward.fn=math:nothing", "defines no function"),
        ("algorithm=ppo generation.temperature=0", "generation.eval.temperature=0"),
        ("algorithm=ppo reward.fn=null", "needs a reward"),
        ("run.dir=a,b", "Quote a value"),
        ("run.dir=${nothing}", "nothing"),
        ("devices", "key=value"),
    ],
)
def test_a_mistake_gives_one_line_with_the_fix_and_starts_nothing(override, message, capsys):
    with pytest.raises(SystemExit, match="1"):
        cli.main([*WALKS, *override.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm=dpo model.path=x algorithm.bta=1", "Did you mean algorithm.beta?"),
        ("algorithm=gkd model.path=x", "algorithm.teacher is required"),
        ("algorithm=ppo", "model.path is required"),
        ("model.path=x", "choose an algorithm"),
    ],
)
def test_a_mistake_in_the_settings_is_found_without_lightning(overrides, message):
    code = "import sys; sys.modules['pytorch_lightning'] = None; from nemo_rl import cli; cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "train", *overrides.split()], capture_output=True, check=False)
    assert done.returncode == 1
    assert message in done.stderr.decode()


@pytest.mark.parametrize("name", BY_CLASS)
def test_the_early_check_uses_each_algorithms_own_settings(name):
    assert getattr(nemo_rl, name).Settings is BY_CLASS[name]


@pytest.mark.exhaustive
def test_the_reward_example_learns_to_rank_walks_from_starts_that_it_never_saw():
    subprocess.run([sys.executable, ROOT / "examples/nemo_reward.py", "run.dir=run"], capture_output=True, check=True)
    rows = jobs.metrics(Path("run"))  # only a few starts are held out, so their accuracy swings
    assert max(row.get("eval/accuracy", 0) for row in rows) > 0.7
    assert sum(row["train/accuracy"] for row in rows[-10:]) / 10 > 0.9


@pytest.mark.parametrize(
    "algorithm",
    [
        "ilql",
        "ppo",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("grpo", "sft", "dpo", "cpo", "orpo", "kto", "gkd")),
    ],
)
def test_each_example_learns_shortest_paths(algorithm):
    command = [sys.executable, ROOT / f"examples/nemo_{algorithm}.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (folder,) = Path("runs").iterdir()
    rows = jobs.metrics(folder)
    assert rows[0]["eval/optimality"] < 0.9 < 0.95 <= rows[-1]["eval/optimality"]
    assert {"train/loss", "train/grad_norm", "time/step", "time/forward", "time/backward", "time/optimizer"} < rows[
        1
    ].keys()
    assert "warn" not in (done.stdout + done.stderr).lower()
    logged = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx([row["train/loss"] for row in rows[1:]])
    assert OmegaConf.load(folder / "config.yaml").versions.torch


@pytest.mark.parametrize(
    ("rows", "override", "message"),
    [
        ([], "", "rows.jsonl has no rows"),
        ([{"question": "a", "response": "b"}], "", "Rename one with data.columns.NAME=ITS_NAME"),
        ([{"prompt": "a" * 99, "completion": "b"}], "", "max_length=64 tokens. Raise that limit"),
        ([{"text": "a"}], "run.dir=rows.jsonl/run", "cannot write to run.dir=rows.jsonl/run"),
        ([{"text": "a"}], "model.path=nobody/nothing", "Check the name and the network"),
        ([{"text": "a"}], "data.train=nobody/nothing", "check the name and the network"),
    ],
)
def test_a_fault_in_the_files_gives_one_line_and_leaves_no_run(rows, override, message, models, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    data = tiny.write_jsonl(Path("rows.jsonl"), rows)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["train", "algorithm=sft", f"model.path={models['gpt2']}", f"data.train={data}", *override.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(Path().glob("runs/*")) == []


def test_an_evaluation_row_with_no_room_for_a_completion_still_gives_a_loss(models, capsys):
    nemo_rl.train(
        models["gpt2"],
        samples=tiny.answered(),
        eval_prompts=tiny.answered(),
        algorithm="sft",
        run={"dir": "a"},
        generation={"max_new_tokens": 64},
    )
    assert "12 of 12 rows of data.eval are longer" in capsys.readouterr().out
    assert [key for key in jobs.metrics(Path("a"))[0] if key.startswith("eval/")] == ["eval/loss"]


def test_the_tasks_score_as_they_say():
    assert randomwalks.optimality(["bda", "bjnaxx", "ba", "bjnbjnbjnb", "b"]) == [1, 6 / 7, 0, 0, 0]
    assert sum(randomwalks.optimality(randomwalks.walks())) / 1000 == pytest.approx(0.35, abs=0.03)
    assert arithmetic.accuracy(["3 + 4 = 7.", "7, or 8", "", "1,007"], [7, 7, 7, 1007]) == [1, 0, 0, 1]


def test_files_and_a_users_own_algorithm_and_reward(models, monkeypatch):
    Path("mine.py").write_text(
        "import nemo_rl\n"
        "def longer(outputs, floor): return [len(o) + f for o, f in zip(outputs, floor)]\n"
        "class Plain(nemo_rl.GRPO):\n"
        "    def advantages(self, rewards): return rewards - rewards.mean()\n"
    )
    tiny.write_jsonl(Path("prompts.jsonl"), [{"question": prompt, "floor": 100} for prompt in tiny.prompts()])
    monkeypatch.setenv("WANDB_MODE", "offline")
    shared = [f"model.path={models['llama']}", "data.columns.prompt=question", "reward.fn=mine.py:longer"]
    shared += ["generation.max_new_tokens=9", "algorithm._target_=mine.py:Plain"]
    cli.main(["train", *shared, "data.train=prompts.jsonl", "batch.size=4", "run.dir=a", "logger=wandb"])
    assert [row.get("train/episodes") for row in jobs.metrics(Path("a"))] == [None, 32, 32, 8]
    import wandb

    assert list(Path("a/wandb").glob("offline-run-*"))
    assert (wandb.run.project, wandb.run.config["batch"]["size"]) == ("nemo-rl", 4)
    cli.main(["eval", *shared, "model.path=a/export", "data.eval=prompts.jsonl", "run.dir=b"])
    assert jobs.metrics(Path("b"))[0]["eval/reward"] == jobs.metrics(Path("a"))[-1]["eval/reward"] > 100


def test_one_call_trains_on_samples_or_on_prompts(models):
    common = {"logger": "none", "generation": {"max_new_tokens": 8}, "optim": {"lr": 3e-3}}
    offline = nemo_rl.train(
        models["gpt2"],
        samples=[["a", "bb"], ["a", "cc"], "zzz"],
        rewards=[0, 1, 0.5],
        trainer={"max_steps": 40},
        algorithm={"target_rate": 1, "target_every": 1, "beta": 10},
        **common,
    )
    assert (type(offline), offline.generate(["a"], temperature=0)) == (nemo_rl.ILQL, ["cc"])
    online = nemo_rl.train(
        models["gpt2"], prompts=tiny.prompts(), reward_fn=tiny.vowels, trainer={"max_steps": 12}, **common
    )
    rows = jobs.metrics(online.trainer.strategy.folder.path)
    assert type(online) is nemo_rl.PPO
    assert rows[-1]["eval/reward"] > rows[0]["eval/reward"] + 2
    with pytest.raises(nemo_rl.UserError, match="1 rewards for 2 samples"):
        nemo_rl.train(models["gpt2"], samples=["a", "b"], rewards=[1])


def test_a_table_shows_text_as_text_and_only_on_rank_zero(capsys, monkeypatch):
    for rank in ("1", "0"):
        monkeypatch.setenv("RANK", rank)
        console.show_table("Title", [{"output": "[bold]x[/nothing]\x1b[2J"}])
    assert capsys.readouterr().out.count(r"[bold]x[/nothing]\x1b[2J") == 1


@pytest.mark.parametrize(("context", "max_length", "want"), [(32768, None, 2048), (1024, None, 512), (32768, 600, 300)])
def test_the_defaults_suit_a_real_model(context, max_length, want):
    path = tiny.save_model(Path("model"), "llama", max_position_embeddings=context)
    job = ["algorithm=grpo", f"model.path={path}", f"data.max_length={max_length or 'null'}"]
    full, lora = (Job(compose(job + more)).algorithm for more in ([], ["model.lora.rank=8"]))
    assert (full.generation.max_new_tokens, full.generation.evaluation.max_new_tokens) == (want, want)
    assert (full.optim.lr, lora.optim.lr, full.model_spec().reference) == (1e-6, 1e-5, False)
    assert nemo_rl.PPO({"path": path, "lora": {"rank": 8}}).optim.lr == 1e-5


@pytest.mark.parametrize(
    ("more", "want"), [({}, 16), ({"reward_fn": tiny.vowels}, 256), ({"trainer": {"max_steps": 0}}, 300)]
)
def test_evaluation_during_training_samples_a_bounded_number_of_rows(more, want, models):
    settings = {"algorithm": "sft", "generation": {"max_new_tokens": 1}, "run": {"dir": "run"}, "logger": "none"}
    nemo_rl.train(models["gpt2"], samples=["ab"], eval_prompts=tiny.prompts(300), **settings, **more)
    assert len(tiny.read_jsonl(Path("run/completions/step_0.jsonl"))) == want
