"""Rollouts that span steps, and episodes with tools, on real models: under layouts, and across a resume."""

import json
from collections import Counter

import engines
import jobs
import numpy as np
import pytest
import tiny
import torch
from pytorch_lightning import Callback
from transformers import AutoModelForCausalLM

import nemo_rl
from nemo_rl import cli
from nemo_rl.data.rows import Row
from nemo_rl.engine.generate.model_runner import ModelRunner
from nemo_rl.launch import signals
from nemo_rl.rollout.backlog import Backlog, choose
from nemo_rl.rollout.experience import make_experience
from nemo_rl.rollout.loop import RolloutLoop
from nemo_rl.rollout.trajectory import RolloutGroup
from nemo_rl.tasks import lookup as task
from nemo_rl.tasks.lookup import TASK, Boxes
from nemo_rl.tasks.small_model import make_model
from nemo_rl.types.episode import Episode
from nemo_rl.types.sampler import CacheDemand, Sampling


class Watch(Callback):
    """Keeps each step's episodes, and what was left unfinished after it."""

    def on_train_start(self, trainer, algorithm):
        self.steps, self.backlogs, collect = [], [], algorithm.collect
        algorithm.collect = lambda rows: self.steps.append(collect(rows)) or self.steps[-1]

    def on_train_batch_end(self, trainer, algorithm, *_):
        self.backlogs.append(algorithm.rollouts.backlog)


@pytest.mark.parametrize(("mask", "gamma", "returns"), [([1, 0, 1], 0.5, [0.5, 1]), ([1, 1, 0], 0, [0, 1])])
def test_returns_pass_over_a_tools_output_and_end_at_the_last_trained_token(mask, gamma, returns, models):
    ppo = nemo_rl.PPO(models["gpt2"], gamma=gamma, gae_lambda=1, kl_weight=0, whiten=False, center_rewards=False)
    batch = make_experience([Episode(np.arange(4), np.array([0, *mask], bool), reward=1)])
    assert ppo.prepare(batch.add(old_value=torch.zeros(1, 2)))["returns"].tolist() == [returns]


def test_after_an_update_each_token_keeps_the_logprob_that_it_was_drawn_with(models):
    policy, prompt = engines.build(models["llama"]), engines.ids(*range(3, 20))
    group, want = RolloutGroup.of(Row("", "", prompt), [5]), []
    for _ in range(2):
        with policy.decoding(Sampling(4), CacheDemand(1, 21, 21)) as sampler:
            loop = RolloutLoop(sampler, policy.stage.topology.world, policy.replicas, 4)
            loop.add([group])
            loop.run(2)
            loop.share()
        want += policy.score([make_experience([group.trajectories[0].episode()])])["logprobs"][0, -2:].tolist()
        policy.update(engines.ragged(40), lambda part, output: (part.token_mean(output["logprobs"]), {}), 0.1)
    assert group.trajectories[0].logprobs.tolist() == pytest.approx(want, abs=1e-5)
    first = engines.logprobs(AutoModelForCausalLM.from_pretrained(models["llama"]), group.trajectories[0].episode())
    assert first[:2].tolist() == pytest.approx(want[:2], abs=1e-5) and first[2:].tolist() != pytest.approx(
        want[2:], abs=0.01
    )


def test_a_stale_tokens_weight_is_its_truncated_importance_ratio(models):
    drawn = np.log(np.float32([0.1, 0.4, 0.2]))
    batch = make_experience([Episode.of([3], [4, 5, 6], sampler_logprobs=drawn)])
    batch = batch.add(advantages=torch.full((1, 3), 3.0), old_logprobs=torch.tensor([[0.5, 0.1, 0.3]]).log())
    assert nemo_rl.GRPO(models["gpt2"]).corrected_advantages(batch)[0].tolist() == pytest.approx([6, 0.75, 4.5])


@pytest.mark.parametrize("seed", range(30))
def test_however_groups_finish_none_is_too_stale_and_none_is_left(seed):
    rng = np.random.default_rng(seed)
    staleness, sizes, groups = int(rng.integers(1, 5)), rng.integers(1, 6, 20).tolist(), []
    unfinished = set()
    for step in range(1, 13):
        later = sizes[step : step + staleness]
        while not (chosen := choose(groups, unfinished, sizes[step - 1], step, later)):
            room = sizes[step - 1] + sum(later[: 12 - step]) - len(groups)
            new = [RolloutGroup(None, [], began=step) for _ in range(rng.integers(room + 1))]
            groups += new
            unfinished = {x for x in groups if x in unfinished.union(new) and rng.random() < 0.9}
        assert len(chosen) == sizes[step - 1] and all(step - x.began <= staleness for x in chosen)
        groups = [x for x in groups if x not in chosen]
    assert groups == []


def geometric(path, staleness, **more):
    """At so high a temperature, each id is as likely as the EOS."""
    job = {"name": "grpo", "model": path, "train": tiny.prompts(4), "eval": None, "data": {"eval_replies": 0}}
    job |= {"batch": {"size": 2}, "algorithm": {"group_size": 2}, "optim": {"lr": 1e-2, "eps": 1e-3}}
    job |= {"generation": {"max_new_tokens": 40, "temperature": 2.0, "eos_ids": tiny.ENDS}}
    return job | {"rollout": {"max_staleness": staleness}} | more


def test_four_prompts_in_batches_of_two_are_each_trained_once_a_visit_across_a_save(models, tmp_path):
    job, watch = geometric(models["llama"], 2, run={"save_every": 1, "keep": 9}), Watch()
    jobs.fit(job, tmp_path / "whole", callbacks=[watch])
    trained = Counter(tiny.TOKENS[e.tokens[0]] + str(len(e.prompt)) for step in watch.steps for e in step)
    assert trained == {p[0] + str(len(p)): 2 * visits for p, visits in zip(job["train"], [2, 2, 1, 1], strict=True)}
    assert any(not x.finish and len(x.tokens) for group in watch.backlogs[0].groups for x in group.trajectories)
    assert len(watch.steps) == 3 and watch.backlogs[-1].groups == []
    jobs.fit(job | {"preempt": 1}, tmp_path / "broken")
    signals.received.clear()
    jobs.fit(job, tmp_path / "broken")
    assert jobs.results(tmp_path / "broken") == jobs.results(tmp_path / "whole")
    torch.testing.assert_close(jobs.saved(tmp_path / "broken", 3), jobs.saved(tmp_path / "whole", 3), atol=0, rtol=0)


def test_a_step_that_fails_leaves_the_backlog_of_the_step_before(models, tmp_path):
    calls = []

    def vowels(outputs):
        calls.append(None)
        return tiny.vowels(outputs) if len(calls) != 5 else 1 / 0

    job = geometric(models["llama"], 2, reward_fn=vowels)
    jobs.fit(job, tmp_path / "whole")
    with pytest.raises(nemo_rl.UserError, match="ZeroDivisionError"):
        jobs.fit(job, tmp_path / "broken")
    jobs.fit(job, tmp_path / "broken")
    assert jobs.results(tmp_path / "broken") == jobs.results(tmp_path / "whole")


def test_with_geometric_lengths_a_trained_token_takes_under_half_the_decoding_steps(tmp_path):
    path = tiny.save_model(tmp_path / "model", "llama", num_hidden_layers=1, max_position_embeddings=512)
    larger = {
        "batch": {"size": 8},
        "algorithm": {"group_size": 8},
        "train": tiny.prompts(96),
        "trainer": {"max_steps": 12},
    }
    larger["generation"] = {"max_new_tokens": 164, "temperature": 1e3}  # four times the mean, as in the reference job
    costs = []
    for staleness in (0, 4):
        jobs.fit(geometric(path, staleness, **larger), tmp_path / str(staleness))
        rows = jobs.metrics(tmp_path / str(staleness))[-12:]
        costs.append(sum(row["rollout/decode_steps"] for row in rows) / sum(row["rollout/length"] for row in rows))
        assert 0.25 * staleness <= np.mean([row["rollout/staleness"] for row in rows]) <= staleness
    print(costs)
    assert costs[1] <= costs[0] / 2


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    job = {"model": TASK.model(tmp_path_factory.mktemp("lookup"), 0, "improver", True), "train": TASK.sample(None)}
    job |= {"eval": TASK.eval()[:6], "reward_fn": "nemo_rl.tasks.lookup:correct", "data": {"format": "auto"}}
    job |= {"name": "ppo", "algorithm": {"group_size": 3, "epochs": 1, "minibatches": 2, "head_width": 8}}
    job |= {"batch": {"size": 4}, "optim": {"lr": 3e-3, "eps": 1e-3}, "generation": {"max_new_tokens": 16}}
    return job | {"rollout": {"environment": "nemo_rl.tasks.lookup:Boxes", "max_turns": 2}}


def test_a_turn_goes_on_from_its_kv_cache_and_only_sampled_tokens_are_trained(lookup, tmp_path, monkeypatch):
    read, resume, watch = [], ModelRunner.resume, Watch()
    monkeypatch.setattr(
        ModelRunner, "resume", lambda self, rows: read.extend(x.length - x.cached for x in rows) or resume(self, rows)
    )
    jobs.fit(
        lookup | {"trainer": {"max_steps": 1}, "data": {"format": "auto", "eval_replies": 0}},
        tmp_path,
        callbacks=[watch],
    )
    model, (episodes,) = AutoModelForCausalLM.from_pretrained(lookup["model"]), watch.steps
    inserted = [np.count_nonzero(~e.loss_mask) - len(e.prompt) for e in episodes]
    assert sorted(read) == sorted(count + 1 for count in inserted if count) != []
    for episode in episodes:
        assert episode.sampler_logprobs.tolist() == pytest.approx(engines.logprobs(model, episode).tolist(), abs=1e-5)
    lines = tiny.read_jsonl(tmp_path / "rollouts/step_1.jsonl")
    assert [(x["group"], x["reward"], x["rewards"]["correct"]) for x in lines] == [
        (e.row, *[e.reward] * 2) for e in episodes[:6]
    ]
    assert all(isinstance(line["advantage"], float) and line["messages"] for line in lines)


def test_layouts_agree_and_resume_each_other(lookup, models, tmp_path):
    stale = lookup | {"rollout": lookup["rollout"] | {"max_staleness": 2}}
    work = {"tools": lookup, "stale_tools": stale, "stale": geometric(models["llama"], 2)}
    work["stale_dapo"] = geometric(models["gpt2"], 1, name="dapo", reward_fn=f"{tiny.__file__}:has_vowel")
    work["small_cache"] = stale | {"generation": {"max_new_tokens": 16, "max_cache_tokens": 60}}
    layouts = {"dp2_pp2": {"pipeline": 2}, "tp2_pp2": {"tensor": 2, "pipeline": 2}}
    for name, job in work.items():
        jobs.fit(job, tmp_path / name)
    jobs.fit(stale | {"preempt": 1}, tmp_path / "resumed")
    signals.received.clear()
    runs = [
        (job | {"parallel": p}, tmp_path / layout / name) for layout, p in layouts.items() for name, job in work.items()
    ]
    jobs.launch([*runs, (stale | {"parallel": {"tensor": 2}}, tmp_path / "resumed")], 4, tmp_path)
    pairs = [(folder, folder.name) for _, folder in runs] + [
        (tmp_path / x, "stale_tools") for x in ("resumed", "small_cache")
    ]
    for folder, name in pairs:
        assert jobs.results(folder) == [pytest.approx(row, abs=1e-5, rel=1e-5) for row in jobs.results(tmp_path / name)]
        torch.testing.assert_close(
            *(jobs.saved(x, 3, "/weight/") for x in (folder, tmp_path / name)), atol=1e-5, rtol=0
        )


def test_a_hybrid_mixture_goes_on_after_its_tools_and_its_layouts_agree(lookup, tmp_path):
    ids = {name: x for name, x in tiny.load_model(lookup["model"]).config.to_dict().items() if name in tiny.SHARED}
    config = tiny.FAMILIES["qwen3_5_moe_text"] | ids | {"num_hidden_layers": 2}
    config["layer_types"] = ["linear_attention", "full_attention"]
    path = make_model(tmp_path / "model", config, task._tokenizer, 0, task._guesses(), 120)
    job, watch = lookup | {"model": path, "rollout": lookup["rollout"] | {"max_staleness": 1}}, Watch()
    jobs.fit(job, tmp_path / "one", callbacks=[watch])
    assert jobs.metrics(tmp_path / "one")[1]["rollout/tool_calls"] > 0
    for episode in watch.steps[0]:
        want = engines.logprobs(tiny.load_model(path), episode).tolist()
        assert episode.sampler_logprobs.tolist() == pytest.approx(want, abs=1e-5)
    jobs.launch([(job | {"parallel": {"expert": 2}}, tmp_path / "two")], 2, tmp_path)
    assert jobs.results(tmp_path / "two") == [
        pytest.approx(x, abs=1e-5, rel=1e-5) for x in jobs.results(tmp_path / "one")
    ]


def test_an_environment_that_answers_differently_after_a_resume_begins_again(lookup, tmp_path, monkeypatch, capsys):
    stale = lookup | {"rollout": lookup["rollout"] | {"max_staleness": 2}}
    algorithm = jobs.fit(stale | {"preempt": 1}, tmp_path)
    signals.received.clear()
    backlog = algorithm.rollouts.backlog
    opened = sum(bool(x.transcript and x.transcript.history) for group in backlog.groups for x in group.trajectories)
    again = Backlog.of(backlog.arrays(), lambda _: None).arrays()
    assert opened and all(np.array_equal(values, again[name]) for name, values in backlog.arrays().items())
    monkeypatch.setattr(Boxes, "reset", lambda self, **_: setattr(self, "_contents", {}))
    jobs.fit(stale, tmp_path)
    assert f"{opened} episodes begin again" in capsys.readouterr().out


def test_the_tool_task_is_learned_and_generate_uses_its_tool(elsewhere, tmp_path):
    cli.main(["train", "algorithm=grpo", "task=lookup", "run.dir=run", "logger=none"])
    rewards = [row["eval/reward"] for row in jobs.metrics(tmp_path / "run") if "eval/reward" in row]
    assert rewards[0] < 0.35 and rewards[-1] >= 0.9
    tiny.write_jsonl(tmp_path / "asked.jsonl", [{"prompt": "What is in box B?", "contents": ["red", "white", "blue"]}])
    cli.main(["generate", "checkpoint=run", "prompts=asked.jsonl", "output=said.jsonl", "generation.temperature=0"])
    said = json.loads((tmp_path / "said.jsonl").read_text())
    assert (said["output"], said["messages"][1]["content"]) == ("white", "white")
    assert (
        "→ {&#34;name&#34;: &#34;open_box&#34;"
        in (tmp_path / "run/report.html").read_text().partition("Training rollouts")[2]
    )
