"""Reward functions and classifiers."""

import threading
import time

import engines
import numpy as np
import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError
from nemo_rl.rollout.rewards.arguments import Sample, copied
from nemo_rl.rollout.rewards.manager import RewardManager, RewardSettings

OUTPUTS = ["one", "a longer one", "bad", "", "five", "six"]
SAMPLES = [Sample(Row("say", "say", extra={"answer": n}), text, [n]) for n, text in enumerate(OUTPUTS)]


def score(workers=1, group_size=1, **settings):
    reward_manager = RewardManager(RewardSettings.parse(settings, "reward"))
    reward_manager.load(engines.context())
    return reward_manager.score(engines.ranks_in_turn(workers), SAMPLES, None, group_size)


def test_a_nested_column_is_copied_at_every_depth_and_a_lock_in_it_is_shared():
    column = {"tests": [{"input": [1, 2], "weights": np.ones(2)}], "lock": threading.Lock()}
    own = copied(column)
    own["tests"][0]["input"].clear()
    own["tests"][0]["weights"][0] = 5
    assert (column["tests"][0]["input"], column["tests"][0]["weights"].tolist()) == ([1, 2], [1, 1])
    assert own["lock"] is column["lock"]


def test_functions_get_the_arguments_that_they_accept():
    def trlx(samples, prompts, outputs, tokenizer):
        return torch.tensor([len(s) - len(p) + len(o) for s, p, o in zip(samples, prompts, outputs, strict=True)])

    def trl(completions, answer, **kwargs):
        return [
            None if n % 2 else np.float32(n + ids[0]) for n, ids in zip(answer, kwargs["completion_ids"], strict=True)
        ]

    totals, parts = score(fn=[trlx, trl], weights=[0.5, 10])
    assert parts == {"trlx": [6, 24, 6, 0, 8, 6], "trl": [0, None, 4, None, 8, None]}
    assert totals == [3, 12, 43, 0, 84, 3]


def test_each_sample_is_scored_once_in_shares_that_keep_groups_whole():
    calls = []
    totals, _ = score(workers=2, group_size=2, fn=lambda answer: calls.append(answer) or answer)
    assert (calls, totals) == ([[0, 1, 2, 3], [4, 5]], list(range(6)))


def test_functions_of_one_name_stay_apart():
    assert score(fn=[lambda answer: answer, lambda answer: [1] * 6])[0] == [1, 2, 3, 4, 5, 6]


def raises(outputs):
    return [1 / (output != "bad") for output in outputs]


def sleeps(outputs):
    for output in outputs:
        while output == "bad":
            try:
                time.sleep(60)
            except Exception:
                continue


def gives_nan(outputs):
    return [float("nan") if output == "bad" else 0 for output in outputs]


def gives_text(outputs):
    return ["1" if output == "bad" else 0 for output in outputs]


def too_few(outputs):
    return [0]


def wants_more(outputs, solution):
    return []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (raises, r"raised ZeroDivisionError.*test_rewards\.py:\d+.*output 'bad'"),
        (sleeps, r"took more than reward\.timeout=1 seconds.*output 'bad'"),
        (gives_nan, "returned nan for .*output 'bad'"),
        (gives_text, "returned '1' for .*output 'bad'"),
        (too_few, "returned 1 values for 6 samples"),
        (wants_more, "takes 'solution', but there are only: answer, prompts"),
    ],
)
def test_a_fault_names_the_function_and_the_sample(function, message):
    with pytest.raises(UserError, match=f"the reward function {function.__name__} {message}"):
        score(fn=function, timeout=1)


def test_metrics_are_per_sample_or_for_all():
    reward_manager = RewardManager(RewardSettings(metric_fn=lambda answer: {"each": [None, *answer[1:]], "all": 7}))
    assert reward_manager.measure(engines.ranks_in_turn(2), SAMPLES, None) == {
        "each": [None, 1, 2, 3, 4, 5],
        "all": [7] * 6,
    }


def classifier(folder, labels, template):
    """Its tokenizer has other ids than the policy's, and pads with the id that ends a turn."""
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer(tiny.TOKENS[::-1])
    tokenizer.chat_template = template
    config = AutoConfig.for_model(**tiny.CONFIGS["llama"], num_labels=labels, pad_token_id=tokenizer.pad_token_id)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda text: model.score(model.model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state)[0, -1]


def test_a_reward_model_reads_its_own_template_at_the_last_real_token(tmp_path):
    logits = classifier(tmp_path, 1, "{% for m in messages %}<turn>{{ m.content }}</s>{% endfor %}")
    want = [logits(f"<turn>say</s><turn>{output}</s>").item() for output in OUTPUTS]
    assert score(model=str(tmp_path))[0] == pytest.approx(want, abs=1e-6)


def test_a_classifier_gives_a_probability_and_adds_to_functions(tmp_path):
    logits = classifier(tmp_path, 3, None)
    want = [n + logits(f"say{output}").softmax(0)[1].item() for n, output in enumerate(OUTPUTS)]
    assert score(model=str(tmp_path), label="LABEL_1", fn=lambda answer: answer)[0] == pytest.approx(want, abs=1e-6)
    with pytest.raises(UserError, match=r"needs reward\.label"):
        score(model=str(tmp_path))


def test_a_language_model_is_no_reward_model(models):
    with pytest.raises(UserError, match="not a trained classifier"):
        score(model=models["gpt2"])
