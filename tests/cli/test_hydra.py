"""Job files, recipes, sweeps, and what the command line says about its settings."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jobs
import pytest
import shapes
import tiny
import torch
import yaml
from commands import compose

import nemo_rl
from nemo_rl import cli
from nemo_rl.cli.config import parse
from nemo_rl.errors import UserError
from nemo_rl.launch.devices import Device
from nemo_rl.models.optim import OptimSettings
from nemo_rl.other_names import _OURS
from nemo_rl.settings import flatten

pytestmark = pytest.mark.usefixtures("elsewhere")
ROOT = Path(__file__).parents[2]
FROM_FILE = ["--config-path", "jobs", "--config-name", "mine"]


@pytest.fixture
def job_file(models, elsewhere):
    """Saved as an editor on Windows would."""
    tiny.write_jsonl(Path("rows.jsonl"), tiny.answered())
    Path("jobs").mkdir()
    Path("jobs/common.yaml").write_text("batch: {size: 4}\nlogger: none\ntrainer: {accelerator: cpu, max_steps: 2}\n")
    lines = ["defaults: [common, _self_]", "algorithm: sft", f"model: {models['llama']}", "data.train: rows.jsonl"]
    lines += ["optim: {lr: 1e-3}", "run:", "  dir: seed-${run.seed}", "  seed: 1"]
    Path("jobs/mine.yaml").write_text("\r\n".join(lines), encoding="utf-8-sig")


def test_the_command_line_overrides_a_job_file_which_overrides_a_recipe_and_presets(job_file):
    values = flatten(compose([*FROM_FILE, "run.seed=2", "recipe=grpo_moe", "parallel=tp2", "algorithm=dapo"]))
    assert (values["run.dir"], values["optim.lr"], values["batch.size"]) == ("seed-2", 1e-3, 4)
    assert (values["algorithm._target_"], values["algorithm.group_size"]) == ("nemo_rl.algorithms.dapo.DAPO", 16)
    assert values["parallel.tensor"] == 2 and "parallel.expert" not in values


def test_a_defaults_list_may_name_our_presets():
    Path("job.yaml").write_text("defaults: [{algorithm: dpo}, {parallel: tp2_pp2}, _self_]\nmodel: {path: x}")
    kind, config = parse(compose(["-cn", "job.yaml"]))
    assert (kind, config.parallel.tensor, config.parallel.pipeline) == (nemo_rl.DPO, 2, 2)


def test_a_runs_own_config_repeats_it(job_file):
    cli.main(["train", *FROM_FILE, "data.format=chat", r"data.system_prompt='a \${b}'"])
    cli.main(["train", "--config-path", "seed-1", "--config-name", "config", "run.dir=again"])
    first, again = (yaml.safe_load(Path(folder, "config.yaml").read_text()) for folder in ("seed-1", "again"))
    assert again["data"]["system_prompt"] == "a ${b}"
    assert first | {"run": None} == again | {"run": None}
    torch.testing.assert_close(jobs.saved(Path("again"), 2), jobs.saved(Path("seed-1"), 2), atol=0, rtol=0)


def test_a_sweep_from_an_example_on_one_rank_and_on_two(job_file):
    sweep = [sys.executable, ROOT / "examples/nemo_sft.py", *FROM_FILE, "--multirun", "optim.lr=1e-3,3e-3"]
    subprocess.run([*sweep, "trainer.devices=1,2"], check=True, capture_output=True)
    runs = {path.name: jobs.results(path) for path in Path("seed-1").iterdir()}
    for rate in (0.001, 0.003):
        one, two = (runs.pop(f"optim.lr-{rate}_trainer.devices-{devices}") for devices in (1, 2))
        assert one[0]["train/lr"] == rate and two == [pytest.approx(row, abs=1e-5) for row in one]
    assert not runs


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--multirun optim.lr=1e-3,-1", "optim.lr=-1"),
        ("optim.lr=1e-3,1e-4", "For a sweep, add --multirun"),
        ("--config-name other", "cannot read the job file"),
        ("recipe=ppo_7b", "ppo_8b"),
        ("learning_rate=1", "Here that is optim.lr."),
        ("algorithm=grpo num_generations=4", "Here that is algorithm.group_size."),
        ("algorithm=grpo algorithm.beta=0.1", "Here that is algorithm.kl_weight."),
        ("algorithm=dpo beta=0.1", "Did you mean algorithm.beta?"),
        ("algorithm=grpo actor_rollout_ref.rollout.n=4", "Here that is algorithm.group_size."),
        ("actor_rollout_ref.actor.optim.lr=1", "Did you mean optim.lr?"),
        ("gradient_accumulation_steps=4", "There is no gradient accumulation setting"),
        ("optim.warmup_steps=1 optim.warmup_ratio=0.1", "and not both"),
    ],
)
def test_what_is_wrong_is_named_before_anything_runs(words, message, job_file, capsys):
    with pytest.raises(SystemExit):
        cli.main(["train", *FROM_FILE, *words.split()])
    assert message in capsys.readouterr().err and not Path("seed-1").exists()


def test_other_trainers_names_are_answered_in_python_too_and_only_with_real_settings(models):
    with pytest.raises(UserError, match=r"Here that is algorithm\.group_size"):
        nemo_rl.GRPO(models["llama"], num_generations=4)
    configs = [parse({"algorithm": name, "model": "x"})[1] for name in ("ppo", "grpo")]
    assert _OURS.keys() <= {key for config in configs for key in config.dotted_keys()}


def test_cfg_version_and_help(job_file, capsys):
    cli.main(["train", *FROM_FILE, "--cfg", "job", "optim.lr=0.5"])
    Path("printed.yaml").write_text(capsys.readouterr().out)
    assert compose(["-cn", "printed"]) == compose([*FROM_FILE, "optim.lr=0.5"])
    cli.main(["--version"])
    assert version("nemo-rl-trainer") in capsys.readouterr().out
    cli.main(["train", "algorithm=grpo", "batch.size=7", "--help"])
    shown = capsys.readouterr().out
    assert "algorithm.clip=0.2\n    How far" in shown and "batch.size=7\n" in shown and "expectile" not in shown


@pytest.mark.parametrize("path", sorted((ROOT / "conf/recipe").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_is_planned_onto_its_gpus(path, capsys):
    recipe = flatten(compose([f"recipe={path.stem}"]))
    shapes.config(shapes.PUBLISHED[recipe["model.path"]]).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    reward = [f"reward.fn={tiny.__file__}:vowels"] * ("generation.max_new_tokens" in recipe)
    cli.main(["plan", f"recipe={path.stem}", "model.path=model", "plan.device=h100", *reward])
    shown = capsys.readouterr().out
    assert "It fits." in shown and "best first: none" not in shown and "# Only planned" in path.read_text()


def test_a_warm_up_as_a_fraction_is_that_of_so_many_steps():
    by_ratio, by_steps = OptimSettings(warmup_ratio=0.07), OptimSettings(warmup_steps=7)
    assert all(by_ratio.learning_rate(step, 100) == by_steps.learning_rate(step, 100) for step in range(1, 101))


def test_the_progress_line_has_the_mfu_and_the_time_left(job_file, monkeypatch, capsys):
    monkeypatch.setattr("nemo_rl.launch.machine.rated", lambda kind: Device(80, 0.01, 1, 1, 1))
    cli.main(["train", *FROM_FILE, "trainer.precision=bf16-mixed", "batch.size=1", "data.shuffle=false"])
    row, model = jobs.metrics(Path("seed-1"))[0], tiny.load_model(compose(FROM_FILE)["model"]["path"])
    tokens, trained = row["train/tokens"] - 1, len(tiny.answered()[0]["completion"]) + 1
    matrices = sum(x.numel() for x in model.model.layers.parameters() if x.dim() == 2)
    flops = 6 * (tokens * matrices + trained * model.lm_head.weight.numel() + 5 * 32 * tokens**2)
    seconds = row["time/forward"] + row["time/backward"] + row["time/optimizer"]
    assert row["train/mfu"] == pytest.approx(flops / seconds / 1e10)
    assert " left, loss=" in (shown := capsys.readouterr().err) and "MFU=" in shown
