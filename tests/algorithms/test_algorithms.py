"""Values worked out by arithmetic, and what each algorithm promises."""

import gc
import math

import jobs
import numpy as np
import pytest
import tiny
import torch
from cases import case
from pytorch_lightning import Callback

import nemo_rl
from nemo_rl.algorithms.ppo import adapt
from nemo_rl.engine.model.stage import Stage
from nemo_rl.errors import UserError
from nemo_rl.rollout.experience import make_experience
from nemo_rl.types.batch import Batch, Ragged
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Output


def advantages(kind, models, *groups):
    episodes = [Episode.of([3], [4], reward=reward, row=row) for row, group in enumerate(groups) for reward in group]
    return kind(models["gpt2"]).prepare(make_experience(episodes))["advantages"][:, 0].tolist()


@pytest.mark.parametrize("name", ["ppo", "ppo_frozen", "ppo_lora_top", "ppo_critic", "grpo_small_cache", "grpo_lora"])
def test_with_a_rate_of_zero_the_ratio_is_one_and_there_is_no_kl(name, models, tmp_path):
    jobs.fit(
        case(name, models, optim={"lr": 0}, generation={"top_k": None}), tmp_path
    )  # GPT-2's config has dropout 0.1
    rows = [(row["train/ratio"], row["rollout/kl"], row["rollout/sampler_gap"]) for row in jobs.metrics(tmp_path)[1:]]
    assert rows == [pytest.approx((1, 0, 0), abs=1e-4)] * 3


def test_no_reference_is_built_or_run_when_nothing_needs_it(models, tmp_path):
    algorithm = jobs.fit(case("rloo", models), tmp_path)
    assert algorithm.policy._reference is None
    assert not {"rollout/kl", "time/scoring"} & jobs.metrics(tmp_path)[1].keys()


def test_a_reward_of_one_returns_one_from_every_token(models):
    ppo = nemo_rl.PPO(models["gpt2"], gae_lambda=1, kl_weight=0, whiten=False, center_rewards=False, reward_clip=10)
    batch = make_experience([Episode.of([3], [4, 5, 2], reward=1), Episode.of([3], [2], reward=50)])
    assert ppo.prepare(batch.add(old_value=torch.zeros(2, 3)))["returns"].tolist() == [[1, 1, 1], [10, 0, 0]]


def test_whitening_counts_no_padding(models):
    def whitened(*rows):
        ppo = nemo_rl.PPO(models["gpt2"], gamma=0, kl_weight=0)  # so that an advantage is minus its value
        batch = make_experience([Episode.of([3], [4] * len(row), reward=0) for row in rows])
        return ppo.prepare(batch.add(old_value=Ragged(-np.float32(row) for row in rows)))["advantages"]

    assert whitened([1, 2, 3], [4]).flatten().tolist() == pytest.approx([-1.342, -0.447, 0.447, 1.342, 0, 0], abs=1e-3)
    assert whitened([5]).item() == 0


def test_the_adaptive_kl_weight():
    assert adapt(0.1, 12, 6, 256 / 10_000) == pytest.approx(0.100512)


def test_two_rows_with_one_prompt_are_two_groups(models):
    assert advantages(nemo_rl.GRPO, models, [0, 0], [1, 1], [0.1] * 3, [7]) == [0] * 8


def test_advantages_are_bounded(models):
    rewards = [0] + [0.95] * 7
    assert advantages(nemo_rl.GRPO, models, rewards) == pytest.approx([-(7**0.5)] + [7**-0.5] * 7)
    assert advantages(nemo_rl.RLOO, models, rewards) == pytest.approx([-0.95] + [0.95 / 7] * 7)


def test_a_reward_of_none_is_counted_and_left_out(models, tmp_path):
    seen = []

    class Spy(Callback):
        def on_train_start(self, trainer, algorithm):
            update = algorithm.update
            algorithm.update = lambda batch, lr: seen.append(batch["advantages"][:, 0].tolist()) or update(batch, lr)

    job = case("rloo", models, algorithm={"group_size": 3}, batch={"size": 1}, eval=["a", "b", "c"])
    jobs.fit(job | {"name": "grpo", "reward_fn": lambda outputs: [1, None, 3]}, tmp_path, callbacks=[Spy()])
    assert seen == [pytest.approx([-1, 1])] * 3
    assert (jobs.metrics(tmp_path)[1]["rollout/unscored"], jobs.metrics(tmp_path)[1]["rollout/reward"]) == (1, 2)


@pytest.mark.parametrize(
    ("name", "reward", "message"), [("ppo", None, "every reward was None"), ("rft", 1, "no step made an update")]
)
def test_a_run_that_can_learn_nothing_fails(name, reward, message, models, tmp_path):
    with pytest.raises(UserError, match=message):
        jobs.fit(case(name, models, reward_fn=lambda outputs: [reward] * len(outputs)), tmp_path)


def test_a_cap_that_cuts_most_completions_is_logged_and_named_once(models, tmp_path, capsys):
    jobs.fit(case("rloo", models, generation={"max_new_tokens": 1, "eos_ids": []}), tmp_path)
    assert capsys.readouterr().out.count("truncated at generation.max_new_tokens=1") == 1
    assert max(row.get("rollout/cut_share", 0) for row in jobs.metrics(tmp_path)) == 1


@pytest.mark.parametrize("name", ["ilql", "dpo", "kto"])
def test_one_long_evaluation_row_does_not_pad_all_the_others(name, models, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_rl.types.batch._CHUNK_ELEMENTS", 200)
    sizes, mask = [], Batch.mask.func
    monkeypatch.setattr(Batch, "mask", property(lambda batch: sizes.append(len(batch) * batch.width) or mask(batch)))
    rows = [{"prompt": "a", "chosen": "b" * (1 if n else 40), "rejected": "c", "reward": n % 2} for n in range(200)]
    job = case(name, models, trainer={"max_steps": 1}) | {"eval": rows}
    jobs.fit(job, tmp_path)
    assert math.isfinite(jobs.metrics(tmp_path)[-1]["eval/loss"])
    assert max(sizes) < len(rows) * 40 / 2


def test_ilql_rewards_only_the_last_action_and_stays_finite(models):
    ilql = nemo_rl.ILQL(models["gpt2"], awac_beta=10, q_head="full")
    ilql.state |= {"reward_mean": 1, "reward_std": 2}
    dialogue = Episode(torch.arange(6).numpy(), torch.tensor([0, 1, 1, 0, 0, 1]).bool().numpy(), reward=5)
    batch = ilql.prepare(make_experience([dialogue]))
    assert batch["token_rewards"].tolist() == [[0, 0, 2]]
    output = Output({name: -torch.ones(1, 3) for name in ("logprobs", "v", "q1", "q2", "q1_logprobs", "q2_logprobs")})
    loss, terms = ilql.loss(
        batch, output | {"q1_target": torch.full((1, 3), 1e4), "q2_target": torch.full((1, 3), 1e4)}
    )
    assert math.isfinite(loss)
    assert (terms["awac_loss"], terms["q_loss"]) == pytest.approx((100, 2 * (2 * 0.01**2 + 3**2) / 3))


def test_ilql_reports_equal_rewards_and_trains_on_fewer_rows_than_a_batch(models, tmp_path, capsys):
    jobs.fit(case("ilql_full", models, train=[row | {"reward": 0.1} for row in tiny.dialogues(3)]), tmp_path)
    assert "every training reward is 0.1" in capsys.readouterr().out
    assert [(row["train/episodes"], row["train/updates"]) for row in jobs.metrics(tmp_path)[1:]] == [(3, 1)] * 3


def test_evaluation_sees_each_row_once_and_leaves_training_alone(models, tmp_path):
    jobs.fit(case("ppo", models), tmp_path / "rare")
    jobs.fit(case("ppo", models, eval=tiny.prompts(7), run={"eval_every": 1}), tmp_path / "often")
    assert [row["prompt"] for row in tiny.read_jsonl(tmp_path / "often/completions/step_2.jsonl")] == tiny.prompts(7)
    torch.testing.assert_close(jobs.saved(tmp_path / "rare", 3), jobs.saved(tmp_path / "often", 3), atol=0, rtol=0)


def test_the_loss_on_evaluation_rows_is_the_loss_that_training_sees(models, tmp_path):
    jobs.fit(case("ilql_full", models, eval=tiny.dialogues()[:6]), tmp_path)
    before, first = jobs.metrics(tmp_path)[:2]
    assert before["eval/loss"] == pytest.approx(first["train/loss"])


def test_a_failed_run_leaves_no_progress_bar_to_print_later(models, tmp_path, capsys):
    class Fail(Callback):
        def on_train_batch_end(self, *_):
            raise UserError("enough")

    with pytest.raises(UserError, match="enough"):
        jobs.fit(case("sft", models), tmp_path, callbacks=[Fail()])
    capsys.readouterr()
    gc.collect()
    assert capsys.readouterr().err == ""


def test_groups_with_no_advantage_never_go_through_the_model_and_change_no_result(models, tmp_path, monkeypatch):
    job, forward, tokens = case("dr_grpo", models, algorithm={"minibatches": 3}), Stage.forward, []
    monkeypatch.setattr(Stage, "forward", lambda self, x, n: tokens.append(len(x.labels)) or forward(self, x, n))
    jobs.fit(job, tmp_path / "skipping")
    skipping = sum(tokens)
    monkeypatch.setattr(
        nemo_rl.DrGRPO, "loss", lambda self, *arguments: nemo_rl.GRPO.loss(self, *arguments)[:], raising=False
    )
    jobs.fit(job, tmp_path / "all")
    assert skipping < sum(tokens) - skipping
    torch.testing.assert_close(jobs.saved(tmp_path / "skipping", 3), jobs.saved(tmp_path / "all", 3), atol=1e-6, rtol=0)
