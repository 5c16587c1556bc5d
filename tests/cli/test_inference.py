"""`nemo-rl eval`, `generate` and `report` on what a run has made."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import tiny

from nemo_rl import cli
from nemo_rl.rollout.source import RolloutSource

pytestmark = pytest.mark.usefixtures("elsewhere")
TESTS = Path(__file__).parents[1]


def train(algorithm, models, *more):
    rows = [row | {"reward": len(row["completion"])} for row in tiny.answered(24)]
    cli.main(
        [
            *("train", f"algorithm={algorithm}", f"model.path={models['llama']}", "run.dir=run", "run.seed=3"),
            *(f"data.train={tiny.write_jsonl(Path('rows.jsonl'), rows)}", "data.holdout=0.3", "optim.lr=1e-2"),
            *(
                f"reward.fn={TESTS}/helpers/tiny.py:vowels",
                "generation.max_new_tokens=7",
                "batch.size=6",
                "logger=none",
                *more,
            ),
        ]
    )
    return evaluated("run")


def evaluated(folder):
    row = jobs.results(Path(folder))[-1]
    return {key: value for key, value in row.items() if key.startswith("eval/")}


def completions(folder, step=3):
    return tiny.read_jsonl(Path(folder, f"completions/step_{step}.jsonl"))


@pytest.mark.parametrize("algorithm", ["dpo", "kto", "ilql", "ppo"])
def test_a_checkpoint_gives_the_runs_own_metrics_and_tables(algorithm, models):
    want = train(algorithm, models, f"judge.fn={TESTS}/helpers/tiny.py:longer")
    cli.main(["eval", "checkpoint=run", "run.dir=again"])
    assert evaluated("again") == pytest.approx(want, abs=1e-6)
    assert completions("again") == completions("run")
    assert {"eval/win_rate", "eval/reward"} < want.keys() and ("eval/loss" in want) == (algorithm != "ppo")


@pytest.mark.parametrize(("algorithm", "alone"), [("sft", True), ("reward", True), ("dpo", False), ("ilql", False)])
def test_an_export_gives_those_that_need_no_starting_model(algorithm, alone, models):
    want = train(algorithm, models)
    cli.main(["eval", "model.path=run/export", "run.dir=again"])
    found = evaluated("again")
    assert found == pytest.approx({key: want[key] for key in found}, abs=1e-6)
    assert (found.keys() == want.keys(), "eval/loss" in found, len(found) > 3) == (alone, alone, True)


@pytest.mark.exhaustive
def test_another_layout_evaluates_and_takes_typed_prompts(models):
    want = train("ilql", models, "generation.eval.temperature=0", "model.lora.rank=2")
    command, layout = [sys.executable, "-m", "nemo_rl"], ["trainer.devices=2", "trainer.accelerator=cpu"]
    subprocess.run(
        [*command, "eval", "checkpoint=run/checkpoints/step_3", "run.dir=again", "parallel=pp2", *layout], check=True
    )
    assert evaluated("again") == pytest.approx(want, abs=1e-5)
    typed = "".join(f"{row['prompt']}\n" for row in completions("run"))
    arguments = ["generate", "model.path=run/export", "parallel=tp2", *layout]
    done = subprocess.run([*command, *arguments], input=typed, capture_output=True, text=True, check=True)
    assert done.stdout == "".join(f"{row['output']}\n" for row in completions("run"))


def test_generate_from_a_file_a_moved_export_and_a_chat(models, capsys, monkeypatch):
    train("dpo", models)
    want = [{key: row[key] for key in ("prompt", "output", "finish")} for row in completions("run")]
    Path("prompts.txt").write_text("".join(f"{row['prompt']}\n" for row in want))
    cli.main(["generate", "checkpoint=run", "prompts=prompts.txt", "output=out.jsonl"])
    assert tiny.read_jsonl(Path("out.jsonl")) == want
    shutil.move("run/export", "moved")
    capsys.readouterr()
    moved = ["generate", "model.path=moved", "generation.max_new_tokens=7"]
    cli.main([*moved, "prompts=prompts.txt", "run.seed=3"])
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == want

    monkeypatch.setattr(sys, "stdin", io.StringIO(f"hi\n\n{'a' * 99}\n"))
    cli.main([*moved, "chat=true", "generation.temperature=0"])
    typed = capsys.readouterr().out
    cli.main(
        [
            *moved,
            "generation.temperature=0",
            "prompts=" + tiny.write_jsonl(Path("chat.jsonl"), [{"prompt": [{"role": "user", "content": "hi"}]}]),
        ]
    )
    assert typed.startswith(
        json.loads(capsys.readouterr().out)["output"] + "\nerror: no completion to prompts that are longer"
    )
    assert not Path("runs").exists()


def test_a_generation_that_fails_keeps_its_finished_rounds(models, capsys, monkeypatch):
    monkeypatch.setattr("nemo_rl.cli.inference._ROUND_ROWS", 2)
    Path("prompts.txt").write_text("a\nb\na\nb\nc\n")
    command = ["generate", f"model.path={models['gpt2']}", "prompts=prompts.txt", "generation.max_new_tokens=9"]
    cli.main([*command, "output=whole.jsonl"])
    whole = tiny.read_jsonl(Path("whole.jsonl"))
    assert [row["prompt"] for row in whole] == list("ababc") and whole[:2] != whole[2:4]
    assert not Path("whole.jsonl.partial").exists()

    complete = RolloutSource.for_evaluation
    monkeypatch.setattr(RolloutSource, "for_evaluation", lambda *x: complete(*x) if len(x[1]) == 2 else 1 / 0)
    for message in ("ZeroDivisionError", "a job that did not finish"):
        with pytest.raises(SystemExit):
            cli.main([*command, "output=out.jsonl"])
        assert message in capsys.readouterr().err
        assert tiny.read_jsonl(Path("out.jsonl.partial")) == whole[:4] and not Path("out.jsonl").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval checkpoint=nowhere", "neither a checkpoint nor a run"),
        ("eval checkpoint=run model.path={gpt2}", "is not the base model"),
        ("eval model.path=run/export judge.fn=math:sin", "evaluate checkpoint=RUN_FOLDER"),
        ("generate checkpoint=run prompts=rows.jsonl output=rows.jsonl", "must be a new file"),
        (
            "generate checkpoint=run prompts=rows.jsonl generation.max_new_tokens=60",
            "rows.jsonl line 1 is among the rows that are longer",
        ),
        ("export checkpoint=run output=run", "already exists"),
        ("export checkpoint=run output=new merged=false", "not trained with LoRA"),
        ("export checkpoint=run outptu=new", "Did you mean output?"),
        ("report rows.jsonl", "rows.jsonl"),
    ],
)
def test_a_mistake_is_named_in_one_line(arguments, message, models, capsys):
    train("sft", models, "trainer.max_steps=1")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1"):
        cli.main(arguments.format(**models).split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_run_writes_its_page_and_report_sets_runs_side_by_side(models):
    train("dpo", models)
    assert completions("run")[0]["prompt"] in Path("run/report.html").read_text()
    shutil.copytree("run", "second")
    cli.main(["report", "run", "second"])
    assert "second" in Path("report.html").read_text()
    written = Path("run/report.html").stat().st_mtime_ns
    train("dpo", models)  # which is finished
    assert Path("run/report.html").stat().st_mtime_ns == written
