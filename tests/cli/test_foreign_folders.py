"""A folder is data: it cannot make us import a file, call a host or read outside it. No secret is shown or saved."""

import json
import shlex
import shutil
from pathlib import Path

import jobs
import pytest
import yaml
from runs import command, refusal

from nemo_rl import cli

pytestmark = pytest.mark.usefixtures("elsewhere")
IMPORTED = Path("imported")


@pytest.fixture
def run(models):
    """A finished run, and a file that leaves a trace if it is imported."""
    Path("mine.py").write_text("def score(outputs): return [len(output) for output in outputs]")
    cli.main(command(models, "grpo", "reward.fn=mine.py:score", "generation.max_new_tokens=4", "trainer.max_steps=1"))
    Path("theirs.py").write_text(
        f"import nemo_rl\nopen({str(IMPORTED.absolute())!r}, 'w')\nGRPO = score = nemo_rl.GRPO"
    )
    Path("prompts.txt").write_text("hi\n")


def edit(path, change):
    values = yaml.safe_load(Path(path).read_text()) if path.endswith("yaml") else json.loads(Path(path).read_text())
    change(values)
    Path(path).write_text(yaml.safe_dump(values) if path.endswith("yaml") else json.dumps(values))


@pytest.mark.parametrize(
    ("group", "key", "value"),
    [
        ("reward", "fn", ["theirs.py:score"]),
        ("reward", "metric_fn", "theirs.py:score"),
        ("judge", "fn", "theirs.py:score"),
        ("judge", "url", "http://127.0.0.1:9/v1"),
        ("algorithm", "_target_", "theirs.py:GRPO"),
        ("data", "eval", ["prompts.txt"]),
    ],
)
def test_what_a_folder_names_is_not_followed(group, key, value, run, capsys):
    edit("run/config.yaml", lambda values: values.setdefault(group, {}).update({key: value}))
    for arguments in (["eval", "checkpoint=run"], ["train", "run.dir=run", "trainer.max_steps=2"]):
        assert f"{group}.{key}=" in refusal(arguments, capsys)
    for model in ("checkpoint=run", "model.path=run/export"):
        arguments = ["generate", model, "prompts=prompts.txt"]
        refusal(arguments, capsys) if key == "_target_" else cli.main(arguments)
    cli.main(["export", "checkpoint=run", "output=again"])
    assert not IMPORTED.exists()


def test_the_printed_overrides_allow_someone_elses_run(run, capsys, monkeypatch, tmp_path):
    cli.main(["eval", "checkpoint=run", "run.dir=own"])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    overrides = shlex.split(refusal(["eval", "checkpoint=run"], capsys).partition("add: ")[2])
    assert overrides == ["data.train=rows.jsonl", "reward.fn=mine.py:score"]
    cli.main(["eval", "checkpoint=run", "run.dir=allowed", *overrides])
    assert jobs.results(Path("allowed")) == jobs.results(Path("own"))


def test_no_file_outside_the_folder_is_copied_or_read(run, capsys, models):
    Path("secret.txt").write_text("a secret")
    state = "run/checkpoints/step_1/state.json"
    shutil.copy(state, "state.json")
    for change, message in (
        (lambda values: values["model"].update(chat_template="secret.txt", num_layers_unfrozen=1), "not a template"),
        (lambda values: values["checksums"].update({"../../../secret.txt": ""}), "missing or damaged"),
        (lambda values: values["model"].update(path="someone/model"), "no record that you made it"),
    ):
        shutil.copy("state.json", state)
        edit(state, change)
        edit("run/config.yaml", lambda values: values["model"].update(path="someone/model"))
        assert message in refusal(["generate", "checkpoint=run", "prompts=prompts.txt"], capsys)
    Path("run/export/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../../secret.txt"}}))
    assert "outside its folder" in refusal(["generate", "model.path=run/export", "prompts=prompts.txt"], capsys)


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@localhost/v1",
        "https://me:hunter2@localhost",
        "me:hunter2@localhost",
        "http://localhost/v1?key=hunter2",
        "http://me:hunter2=(@localhost",
    ],
)
def test_a_password_in_a_url_reaches_no_file_and_no_console(url, models, capsys):
    assert "hunter2" not in refusal(command(models, "sft", f"judge.url={url}"), capsys)
    assert not Path("run").exists()
