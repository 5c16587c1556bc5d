"""What the newer families export besides plain weights: adapters and reward models."""

import engines
import jobs
import peft
import pytest
import tiny
import torch
from cases import case
from transformers import AutoModelForSequenceClassification

from nemo_rl.errors import UserError
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode

NEWER = [name for name in tiny.FAMILIES if name not in tiny.CONFIGS]
NO_CLASSIFIER = ["glm4_moe", "qwen3_5_moe_text", "qwen3_5_moe"]  # in transformers
ONE_STEP = {"trainer": {"max_steps": 1}, "optim": {"lr": 0.03}, "keep_gradients": False}
BATCH = engines.ragged(len(tiny.TOKENS), 12, 2)


@pytest.mark.parametrize("family", NEWER)
def test_an_adapter_gives_the_trained_policy_merged_and_through_peft(family, models, tmp_path):
    model = {"path": models[family], "lora": {"rank": 2}, "num_layers_unfrozen": 4}
    policy = jobs.fit(case("sft", models, model=model, eval=None, **ONE_STEP), tmp_path).policy
    want, base = policy.score([BATCH])["logprobs"][BATCH.mask], tiny.load_model(models[family])
    assert (torch.cat([engines.logprobs(base, e) for e in BATCH.episodes]) - want).abs().max() > 0.01
    for theirs in (
        tiny.load_model(tmp_path / "export"),
        peft.PeftModel.from_pretrained(base, tmp_path / "export/adapter"),
    ):
        found = torch.cat([engines.logprobs(theirs, episode) for episode in BATCH.episodes])
        torch.testing.assert_close(found, want, atol=1e-5, rtol=0)
    again = engines.build(
        models[family], model={"lora": {"rank": 2, "path": str(tmp_path / "export/adapter")}, "num_layers_unfrozen": 4}
    )
    torch.testing.assert_close(again.score([BATCH])["logprobs"][BATCH.mask], want, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", [name for name in NEWER if name not in NO_CLASSIFIER])
def test_a_reward_model_scores_alike_in_transformers(family, models, tmp_path):
    job = case("reward", models, model={"path": models[family]}, eval=None, **ONE_STEP)
    want = jobs.fit(job, tmp_path).policy.score([Batch.of([Episode.of([3, 4], [5, tiny.EOS, 0])])])["score"][0, -1]
    theirs = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    assert theirs(torch.tensor([[3, 4, 5, tiny.EOS]])).logits.item() == pytest.approx(want.item(), abs=1e-5) != 0


@pytest.mark.parametrize("family", NO_CLASSIFIER)
def test_a_reward_model_that_transformers_lacks_serves_as_ours(family, models, tmp_path):
    job = case("reward", models, model={"path": models[family]}, eval=None, **ONE_STEP)
    jobs.fit(job, tmp_path / "scorer")
    job = case("rloo", models, reward={"model": str(tmp_path / "scorer/export")}, reward_fn=None, **ONE_STEP)
    jobs.fit(job, tmp_path / "run")
    assert jobs.metrics(tmp_path / "run")[1]["rollout/reward_std"] > 0


def test_a_lora_target_that_the_model_lacks_is_refused(models):
    with pytest.raises(UserError, match="q_proj"):
        engines.build(models["qwen3"], model={"lora": {"rank": 2, "targets": ["query"]}})
