"""ILQL's returns, its choice of beta, and its export as a plain model. `test_layouts.py` has its loss."""

import json
import random
import re
from pathlib import Path

import jobs
import numpy as np
import peft
import pytest
import tiny
import torch
from cases import case
from commands import compose
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import nemo_rl
from nemo_rl import cli
from nemo_rl.models.steering import Steering
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode

pytestmark = pytest.mark.usefixtures("elsewhere")
IDS = [5, 9, 3, 17, 22, 8]
QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def steered_logprobs(algorithm):
    """Ours, after the last of `IDS`."""
    batch = Batch.of([Episode.of(IDS, [0])])
    return torch.from_numpy(algorithm.policy.average(batch, lambda x: algorithm.steer(x).log_softmax(1), 1)).float()


@torch.no_grad()
def served_logprobs(model, processor=None):
    model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str) else model
    processor = processor and processor(model)
    logits = model(torch.tensor([IDS])).logits[:, -1]
    return (processor(None, logits) if processor else logits).log_softmax(1)[0]


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def loaded(path, **algorithm):
    settings = {"trainer": {"max_steps": 0}, "generation": {"max_new_tokens": 2}, "logger": "none"}
    return nemo_rl.train(path, eval_prompts=["a"], algorithm=algorithm, **settings)


@pytest.mark.parametrize("seed", range(5))
def test_discounted_sums_equal_a_loop(seed):
    rng = random.Random(seed)
    batch = Batch.of([Episode.of([3], [4] * rng.choice([1, 2, 7, 8, 9, 300])) for _ in range(5)])
    terms, discounts = (
        torch.randn(batch.mask.shape, dtype=torch.float64),
        torch.tensor([[0, 1, 0.5, 0.99, 0.1]]).T.double(),
    )
    want = torch.zeros_like(terms)
    for row, episode in enumerate(batch.episodes):
        total = 0
        for token in reversed(range(episode.num_trained)):
            want[row, token] = total = terms[row, token] + discounts[row, 0] * total
    torch.testing.assert_close(batch.discounted_sums(terms, discounts), want)


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("family", [*tiny.CONFIGS, "llama_tied", "gemma3", "qwen3_5_moe", "gpt_oss"])
def test_the_export_is_the_steered_policy_in_plain_transformers(family, lora, models):
    job = case("ilql", models, model={"path": models[family], "lora": {"rank": lora}}, algorithm={"beta": "auto"})
    algorithm = jobs.fit(job, "run")
    model, report = tiny.load_model("run/export", output_loading_info=True)
    assert not any(report.values())
    close(served_logprobs(model), want := steered_logprobs(algorithm))
    unsteered = served_logprobs("run/export", lambda model: Steering(model, "run/export", beta=0))
    episode = Batch.of([Episode.of(IDS, [7])])
    assert unsteered[7].item() == pytest.approx(algorithm.policy.score([episode])["logprobs"].item(), abs=1e-4)
    assert (unsteered - want).abs().max() > 0.3


@pytest.mark.parametrize(("family", "lora"), [("gpt2", 0), ("llama", 0), ("gpt_neox", 2), ("qwen2", 2)])
def test_nothing_steers_twice(family, lora, models):
    job = case("ilql", models, model={"path": models[family], "lora": {"rank": lora}}, algorithm={"beta": "auto"})
    algorithm = jobs.fit(job, "run")
    want, beta = steered_logprobs(algorithm), algorithm.beta
    close(served_logprobs("run/export", lambda model: Steering(model, "run/export")), want)
    again = loaded("run/export")
    assert again.beta == beta
    close(steered_logprobs(again), want)

    algorithm.settings = algorithm.settings.model_copy(update={"beta": 8})
    stronger = steered_logprobs(algorithm)
    cli.main(["export", "checkpoint=run", "output=run/eight", "algorithm.beta=8"])
    close(served_logprobs("run/eight"), stronger)
    close(steered_logprobs(loaded("run/export", beta=8)), stronger)
    close(served_logprobs("run/export", lambda model: Steering(model, "run/export", beta=8)), stronger)
    cli.main(
        [
            "eval",
            "model.path=run/eight",
            "run.dir=evaluation",
            "data.eval=" + tiny.write_jsonl(Path("a.jsonl"), [{"prompt": "a"}]),
            "reward.fn=null",
        ]
    )
    assert jobs.metrics(Path("evaluation"))[0]["eval/beta"] == 8
    if lora:
        cli.main(["export", "checkpoint=run", "output=adapter", "merged=false"])
        adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(models[family]), "adapter")
        close(served_logprobs(adapted, lambda model: Steering(model, "adapter")), want)

    still = {"optim": {"lr": 0}, "algorithm": {"head_lr": 0, "target_rate": 0, "target_warmup": False, "beta": "auto"}}
    jobs.fit(case("ilql", models, model={"path": "run/export"}, **still), "more")
    close(served_logprobs("more/export"), want)
    cli.main(["export", "checkpoint=more", "output=more/again"])
    close(served_logprobs("more/again"), want)
    jobs.fit(case("sft", models, model={"path": "run/export"}, optim={"lr": 0}), "sft")
    close(served_logprobs("sft/export"), want)


def test_a_server_that_reads_every_safetensors_file_is_pointed_at_the_model_alone(models):
    jobs.fit(case("ilql", models), "run")
    files = json.loads(Path("run/export/model.safetensors.index.json").read_text())["weight_map"]
    assert files == dict.fromkeys(load_file("run/export/model.safetensors"), "model.safetensors")


@pytest.mark.parametrize("name", ["ilql", "ilql_full"])
@pytest.mark.parametrize("budget", [None, 0.02, 0.5])
def test_auto_spends_the_budget_on_the_training_rows(name, budget, models):
    job = case(name, models, algorithm={"beta": "auto", "kl_budget": budget}, eval=None, reward_fn=None)
    data = jobs.fit(job, "run").trainer.datamodule
    model = AutoModelForCausalLM.from_pretrained("run/export")
    steered, plain = Steering(model, "run/export"), Steering(model, "run/export", beta=0)
    kl = []
    for episode in (data.store[number].episodes[0] for number in range(len(data.store))):
        for place in episode.actions:
            logits = model(torch.tensor(episode.tokens[None, :place])).logits[:, -1]
            pair = (torch.distributions.Categorical(logits=processor(None, logits)) for processor in (steered, plain))
            kl.append(torch.distributions.kl_divergence(*pair).item())
    assert np.mean(kl) == pytest.approx(budget or 0.15, rel=0.06)  # it is interpolated between powers of two
    assert jobs.metrics(Path("run"))[-1]["eval/beta"] == steered.beta


def test_equal_rewards_steer_nothing(models):
    rows = [row | {"reward": 3} for row in tiny.dialogues()]
    assert jobs.fit(case("ilql", models, train=rows, algorithm={"beta": "auto"}), "run").beta == 0


def test_a_reward_for_each_turn_is_not_drowned_by_the_noise_of_earlier_turns(models):
    rng = random.Random(0)
    turns = [[rng.choice("ab"), rng.choice("yn")] for _ in range(256)]
    rows = [
        {"messages": ["p", first, "q", second], "reward": [rng.gauss(0, 3), float(second == "y")]}
        for first, second in turns
    ]
    settings = {"optim": {"lr": 1e-2}, "trainer": {"max_steps": 60}, "data": {"format": "raw"}, "logger": "none"}
    algorithm = nemo_rl.train(models["llama"], samples=rows, generation={"max_new_tokens": 2}, **settings)
    assert algorithm.generate([{"messages": ["p", first, "q"]} for first in "ab"], temperature=0) == ["y", "y"]


def test_an_8b_model_with_lora_is_planned_onto_one_h100(capsys):
    Path("8b").mkdir()
    Path("8b/config.json").write_text(json.dumps(QWEN3_8B))
    cli.main(["plan", "algorithm=ilql", "model.path=8b", "model.lora.rank=16", "plan.device=h100"])
    text = capsys.readouterr().out
    assert "It fits" in text and float(re.search(r"heads\W+([\d.]+)", text)[1]) < 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", [1, 2, 3])  # `test_cli.py` has the seed 0
def test_the_defaults_learn_shortest_paths(seed):
    assert compose(["algorithm=ilql", "task=randomwalks"])["algorithm"].keys() == {"_target_"}
    cli.main(["train", "algorithm=ilql", "task=randomwalks", f"run.seed={seed}", "run.dir=run", "logger=none"])
    assert jobs.metrics(Path("run"))[-1]["eval/optimality"] >= 0.95
