"""Commands that start a run in this process, and looks at its folder."""

from pathlib import Path

import pytest
import tiny

from nemo_rl import cli


def command(models, algorithm="sft", *more):
    rows = tiny.write_jsonl(Path("rows.jsonl"), [row | {"reward": len(row["completion"])} for row in tiny.answered()])
    job = [f"algorithm={algorithm}", f"model.path={models['gpt2']}", f"data.train={rows}", "batch.size=4"]
    return ["train", *job, "run.dir=run", "logger=none", *more]


def refusal(arguments, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1"):
        cli.main(arguments)
    return capsys.readouterr().err


def kept(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
