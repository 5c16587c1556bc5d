"""A micro-batch that runs out of memory costs the run nothing."""

import re

import jobs
import pytest
from cases import case, densely
from runs import kept
from test_layouts import assert_matches

from nemo_rl.errors import UserError

ROOMY = {"batch": {"max_tokens": 1000}}


@pytest.mark.parametrize("name", ["dpo", "ppo", "gkd"])
def test_the_run_goes_on_with_less_and_trains_the_same(name, models, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("nemo_rl.engine.train.out_of_memory._FEWEST_TOKENS", 1)
    with jobs.running_out(room=70):
        jobs.fit(case(name, models, **ROOMY), tmp_path)
    assert re.search(r"batch.max_tokens=500 model.recompute=0.*model.recompute=5", capsys.readouterr().out, re.S)
    assert_matches(tmp_path, densely(case(name, models)))
    assert jobs.metrics(tmp_path)[-1]["memory/peak_gib"] > 0.1


def test_replicas_agree_when_one_of_them_runs_out(models, tmp_path):
    jobs.launch([(case("sft", models, **ROOMY, room=100), tmp_path / "run")], 2, tmp_path)
    assert "ran out of memory" in next(tmp_path.glob("*/log")).read_text()
    assert_matches(tmp_path / "run", densely(case("sft", models)))


def test_with_nothing_left_to_give_up_it_saves_and_names_the_settings(models, tmp_path):
    with jobs.running_out(room=1), pytest.raises(UserError, match=r"out of memory on an episode .* parallel\.tensor"):
        jobs.fit(case("sft", models), tmp_path)
    assert kept(tmp_path) == ["step_1"]
    jobs.fit(case("sft", models), tmp_path)
    assert_matches(tmp_path, densely(case("sft", models)))
