"""Reward functions that were written for TRL or verl, or that use processes, run unchanged."""

import asyncio
import sys
import time
from pathlib import Path

import commands
import engines
import jobs
import pytest
import tiny
import torch
from cases import case
from chats import template, user
from transformers import AutoConfig, AutoModelForSequenceClassification

from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError
from nemo_rl.rollout.rewards.arguments import Sample
from nemo_rl.rollout.rewards.classifier import Classifier
from nemo_rl.rollout.rewards.manager import RewardManager, RewardSettings

pytestmark = pytest.mark.usefixtures("elsewhere")


def score(fn, outputs, prompt="say", workers=1, timeout=600, **extra):
    row = Row(prompt, "say", extra=extra)
    reward_manager = RewardManager(RewardSettings.parse({"fn": fn, "timeout": timeout}, "reward"))
    return reward_manager.score(engines.ranks_in_turn(workers), [Sample(row, output, [3]) for output in outputs], None)


def test_trls_own_reward_gets_messages_with_their_tags():
    encoder = tiny.encoder(template("qwen3"))  # in which `<think>` is a special token
    output = encoder.completion_text(torch.tensor([5]).numpy(), encoder.encode("<think>a</think>b"), ())
    assert score("trl.rewards:think_format_reward", [output, "b"], [user("Hi?")])[0] == [1, 0]
    assert score(lambda completions: [len(text) for text in completions], ["ab"])[0] == [2]


def test_verls_compute_score():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        assert (data_source, extra_info, kwargs) == ("gsm8k", {"index": 7}, {})
        right = solution_str == ground_truth
        return {"score": 2.0 * right, "acc": right, "pred": solution_str} if right else 0

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return [float(a == b) for a, b in zip(solution_strs, ground_truths, strict=True)]

    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 7}}
    totals, parts = score([compute_score, batched], ["4", "5"], workers=2, **row)
    assert (totals, parts["compute_score/acc"]) == ([3, 0], [1, None])
    with pytest.raises(UserError, match="takes a ground truth, but the rows have no reward_model"):
        score(compute_score, ["4"])


def test_async_functions_run_together_on_one_loop():
    waiting, loops = [], set()

    async def meet():
        loops.add(asyncio.get_running_loop())
        waiting.append(None)
        while len(waiting) % 3:
            await asyncio.sleep(0.001)

    async def whole(outputs):
        await meet()
        return [1] * len(outputs)

    async def each(solution_str):
        await meet()
        return len(solution_str)

    for _ in range(2):
        assert score([whole, lambda outputs: [10, 10], each], ["a", "bb"], timeout=20)[0] == [12, 13]
    assert len(loops) == 1


@pytest.mark.parametrize(("seconds", "message"), [(60, "took more than reward.timeout=1"), (0, "raised ZeroDivision")])
def test_an_async_function_that_hangs_or_raises_is_named(seconds, message):
    async def broken(outputs):
        await asyncio.sleep(seconds)
        return 1 / 0

    with pytest.raises(UserError, match=f"broken {message}"):
        score(broken, ["a"], timeout=1)


def test_a_function_may_change_its_arguments():
    def greedy(prompts, tests, completion_ids):
        for prompt, own, ids in zip(prompts, tests, completion_ids, strict=True):
            prompt.append(own.pop())
            ids.clear()
        return [len(own) + len(prompt) for prompt, own in zip(prompts, tests, strict=True)]

    assert score([greedy, greedy], ["a"] * 4, [user("Hi?")], tests=[[1], [2], [3], [4]])[0] == [10] * 4


def test_the_trainers_state_and_the_logging_hooks(models):
    def logging(outputs, trainer_state, log_metric, log_extra, **kwargs):
        log_metric("done", trainer_state.global_step / trainer_state.max_steps)
        log_extra("shouted", [output.upper() for output in outputs])
        return tiny.vowels(outputs)

    jobs.fit(case("rloo", models, reward_fn=logging), "run")
    assert [row["rollout/reward/logging/done"] for row in jobs.metrics(Path("run"))[1:]] == pytest.approx(
        [0, 1 / 3, 2 / 3]
    )
    assert all(row["shouted"] == row["output"].upper() for row in tiny.read_jsonl(Path("run/completions/step_3.jsonl")))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier ones evaluate an annotation at once")
def test_an_annotation_may_name_what_only_a_type_checker_imports():
    def reward(outputs: list[str], tokenizer: NotImported):  # noqa: F821
        return [len(text) for text in outputs]

    assert score(reward, ["abc"])[0] == [3]


_SANDBOX = """
import multiprocessing, signal, subprocess, time

def length(text):
    return len(text)

def reward(outputs):
    process = multiprocessing.Process(target=lambda: time.sleep(600))  # which only a fork can be given
    process.start()
    process.terminate()
    process.join()
    multiprocessing.Process(target=time.sleep, args=(600,)).start()  # and forgets it
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(100)
    with multiprocessing.Pool(2) as pool:
        lengths = pool.map(length, outputs)
    signal.alarm(0)
    return lengths

def stuck(outputs):
    subprocess.Popen(["sleep", "600"])
    process = multiprocessing.Process(target=time.sleep, args=(600,))
    process.start()
    process.join()
"""


@pytest.mark.parametrize(
    ("name", "devices", "code"),
    [
        ("reward", 1, 0),
        ("stuck", 2, 1),
        *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in (("reward", 2, 0), ("stuck", 1, 1))),
    ],
)
def test_a_function_may_use_processes_and_leaves_none_behind(name, devices, code, models, tmp_path):
    Path("sandbox.py").write_text(_SANDBOX)
    more = [f"reward.fn=sandbox.py:{name}", f"reward.timeout={2 if code else 60}", f"trainer.devices={devices}"]
    process = commands.start(commands.training(tmp_path, models["gpt2"], *more), tmp_path / "log")
    assert process.wait(120) == code, (tmp_path / "log").read_text()
    time.sleep(0.2)
    assert commands.survivors(process) == []


def test_a_roberta_classifier_whose_tokenizer_states_no_limit(tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model("roberta", vocab_size=len(tiny.TOKENS), max_position_embeddings=514, **shape)
    model, tokenizer = AutoModelForSequenceClassification.from_config(config).eval(), tiny.tokenizer()
    tokenizer.chat_template = None
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    (classifier := Classifier(str(tmp_path), None)).load_whole(torch.device("cpu"), torch.float32)
    text = "abcdef" * 100
    scores = classifier.score(engines.ranks_in_turn(1), [Sample(Row(""), text)])
    want = model(torch.tensor([tokenizer(text[-512:]).input_ids])).logits.softmax(1)[0, 1].item()
    assert list(scores.values()) == [[pytest.approx(want)], [1.0]]
