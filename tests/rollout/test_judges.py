"""Win rates, and the three kinds of judge."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import jobs
import pytest
import tiny
import torch
from cases import case
from dense import turn
from scipy.stats import binomtest
from tiny import longer
from transformers import AutoModelForSequenceClassification

import nemo_rl
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError
from nemo_rl.rollout.rewards.arguments import Sample
from nemo_rl.rollout.rewards.judges import Judge, JudgeSettings
from nemo_rl.run.callbacks import outcome, tally

EAGER = {"optim": {"lr": 3e-2}, "eval": tiny.prompts(9)}
LONGER = {"fn": "tiny:longer"}


def outputs(folder, step):
    return [row["output"] for row in tiny.read_jsonl(folder / f"completions/step_{step}.jsonl")]


def assert_rate(folder, step, score):
    """The rate is what the completions in the two tables give."""
    leads = [
        score(n, new) - score(n, old)
        for n, (new, old) in enumerate(zip(outputs(folder, step), outputs(folder, 0), strict=True))
    ]
    wins, losses, row = sum(x > 0 for x in leads), sum(x < 0 for x in leads), jobs.metrics(folder)[step]
    assert wins + losses > 2
    assert (row["eval/wins"], row["eval/losses"], row["eval/ties"]) == (wins, losses, len(leads) - wins - losses)
    assert row["eval/win_rate"] == pytest.approx(0.5 + (wins - losses) / 2 / len(leads))
    assert row["eval/baseline_length"] == jobs.metrics(folder)[0]["eval/length"]


@pytest.mark.parametrize("name", ["sft", "dpo", "ipo_lora", "gkd", "ilql_full", "rloo"])
def test_the_rate_is_against_the_starting_model_across_a_resume(name, models, tmp_path):
    for preempt in (2, None):
        jobs.fit(case(name, models, **EAGER, judge=LONGER, preempt=preempt), tmp_path)
    assert jobs.metrics(tmp_path)[0]["eval/win_rate"] == 0.5
    assert_rate(tmp_path, 3, lambda _, text: len(text))


def test_a_judge_added_on_a_resume_still_gets_the_starting_model(models, tmp_path):
    jobs.fit(case("sft", models, **EAGER, preempt=2), tmp_path)
    jobs.fit(case("sft", models, **EAGER, judge=LONGER), tmp_path)
    assert_rate(tmp_path, 3, lambda _, text: len(text))


def test_a_sharded_policy_is_judged_by_a_sharded_reward_model_and_by_a_function(models, tmp_path):
    layouts = {"model": {"tensor": 2}, "fn": {"pipeline": 2}}
    judges = {"model": {"model": models["scorer"]}, "fn": LONGER}
    jobs.launch(
        [(case("dpo", models, **EAGER, judge=judges[k], parallel=layouts[k]), tmp_path / k) for k in judges],
        2,
        tmp_path,
    )
    scorer = AutoModelForSequenceClassification.from_pretrained(models["scorer"])

    def score(number, text):
        return scorer(torch.tensor([[0, *turn("u", EAGER["eval"][number]), *turn("a", text)]])).logits.item()

    assert_rate(tmp_path / "model", 3, score)
    assert_rate(tmp_path / "fn", 3, lambda _, text: len(text))


def test_each_callback_follows_the_evaluations_unless_it_has_its_own_interval(models, tmp_path):
    job = case("sft", models, run={"eval_every": 2}, trainer={"max_steps": 7})
    for name, every in (("same", None), ("own", 3)):
        callbacks = [nemo_rl.LogCompletions(every=every), nemo_rl.WinRate(longer, every=every)]
        jobs.fit(job, tmp_path / name, callbacks=callbacks)
        rows, want = jobs.metrics(tmp_path / name), [0, 3, 6, 7] if every else [0, 2, 4, 6, 7]
        assert [row["step"] for row in rows if "eval/win_rate" in row] == want
        assert sorted(int(path.stem[5:]) for path in (tmp_path / name).glob("completions/*")) == want
        assert [row["step"] for row in rows if "eval/reward" in row] == [0, 2, 4, 6, 7]


def test_a_judge_that_always_picks_the_first_gives_only_ties(models, tmp_path):
    jobs.fit(case("sft", models, **EAGER, judge={"fn": lambda completions: [0] * len(completions)}), tmp_path)
    assert jobs.metrics(tmp_path)[3]["eval/ties"] == 9


def test_a_judge_that_breaks_later_is_counted_and_one_that_never_works_stops_the_start(models, tmp_path):
    calls = []

    def tiring(first):
        calls.append(first)
        return [0 / (len(calls) <= 4)]

    jobs.fit(case("sft", models, **EAGER, judge={"fn": tiring}), tmp_path / "later")
    last = jobs.metrics(tmp_path / "later")[3]
    assert last["eval/judge_failures"] == 9 - last["eval/ties"] > 2
    with pytest.raises(UserError, match="no verdict in a trial: the judge function tiring raised ZeroDivisionError"):
        jobs.fit(case("sft", models, judge={"fn": tiring}), tmp_path / "never")


def test_outcomes_and_the_interval():
    verdicts = [(0, 1), (1, 0), (0, 0), (0.5, 0.5), (0.5, 1), (0, "why")]
    assert [outcome(*both) for both in verdicts] == ["win", "loss", "tie", "tie", "win", "failure"]
    metrics = tally(["win"] * 12 + ["tie"] * 4 + ["loss"] * 4 + ["failure"] * 5)
    want = (0.7, *binomtest(14, 20).proportion_ci(method="wilson"))
    assert [metrics[f"eval/win_rate{end}"] for end in ("", "_low", "_high")] == pytest.approx(want)
    assert "eval/win_rate" not in tally(["failure"])


@pytest.fixture
def server():
    """Answers with each item of `script` in turn, and then with its last: a text, a status, seconds of silence,
    or a function from the request to a status and a text."""
    state = SimpleNamespace(script=[], requests=[], retry_after="3600", finish="stop")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((self.path, self.headers.get("Authorization"), body))
            item = state.script[min(len(state.requests), len(state.script)) - 1]
            if isinstance(item, float):
                return time.sleep(item)
            status, answer = item(body) if callable(item) else (item if isinstance(item, int) else 200, item)
            self.send_response(status)
            self.send_header("Retry-After", state.retry_after)
            self.end_headers()
            choice = {"message": {"content": answer}, "finish_reason": state.finish}
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    def ask(script, matches=1, **settings):
        state.script, row = script, Row([{"role": "user", "content": "Why?"}])
        judge = Judge.of(JudgeSettings(url=f"http://127.0.0.1:{http.server_port}/v1/", concurrency=1, **settings))
        match = tuple(Sample(row, text) for text in ('one", "B": "', "two"))
        return judge.compare(SimpleNamespace(map=lambda f, items: list(map(f, items))), [match] * matches, None)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        state.ask = ask
        yield state
        http.shutdown()


def test_a_chat_judge_gets_the_completions_as_data_and_only_its_own_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "other")
    server.ask(["A"])
    monkeypatch.setenv("JUDGE_API_KEY", "secret")
    server.ask(["A"], model="big")
    (path, none, _), (_, key, body) = server.requests
    assert (path, none, key, body["model"]) == ("/v1/chat/completions", None, "Bearer secret", "big")
    case = json.loads(body["messages"][0]["content"].split("\n\n")[1])
    assert (case["A"], case["B"]) == ('one", "B": "', "two")
    with pytest.raises(UserError) as caught:
        nemo_rl.WinRate(url="https://me:secret@localhost/v1")
    assert "secret" not in str(caught.value)


def test_only_a_plain_answer_is_a_verdict(server):
    clear = {"A": 0, " b\n": 1, "**B**": 1, "Tie.": 0.5, "Reply A is better.": 0, "<think>A or B</think> B": 1}
    unclear = ["", "A or B", "A good question!", "B is not better", "B is worse", "Both", None]
    verdicts = server.ask([*clear, *unclear], len(clear) + len(unclear))
    assert verdicts[: len(clear)] == list(clear.values())
    assert all(isinstance(verdict, str) for verdict in verdicts[len(clear) :])


@pytest.mark.parametrize(
    ("script", "want", "requests"),
    [
        ([429, "B"], 1, 2),
        ([2.0, "A"], 0, 2),
        ([503], "answered 503", 2),
        ([2.0], "did not answer", 2),
        ([401], "401", 1),
    ],
)
def test_retries_and_waits_are_bounded(script, want, requests, server):
    (verdict,) = server.ask(script, retries=1, timeout=1)
    assert (want in verdict if isinstance(want, str) else verdict == want, len(server.requests)) == (True, requests)


def test_a_server_that_has_gone_is_not_asked_about_every_row(server):
    assert len(server.ask([500], 50, retries=0)) == 50
    assert len(server.requests) == 2


def test_a_server_that_asks_for_a_wait_gets_it(server):
    server.retry_after, ready = "2", time.monotonic() + 1.9
    assert server.ask([lambda _: (200, "B") if time.monotonic() > ready else (429, "")], 5, retries=1) == [1] * 5


def test_an_answer_that_was_cut_off_is_no_verdict(server):
    server.finish = "length"
    assert "truncated" in server.ask(["I will first read Reply A"])[0]


def test_a_reasoning_model_that_refuses_the_usual_options_can_judge(server):
    def reasoning(body):
        refused = [name for name in ("max_tokens", "temperature") if name in body]
        return (400, f"Unsupported parameter: '{refused[0]}'. Try 'max_completion_tokens'.") if refused else (200, "A")

    assert server.ask([reasoning], 3, max_tokens=900) == [0] * 3
    assert (len(server.requests), server.requests[-1][2]["max_completion_tokens"]) == (5, 900)


@pytest.mark.parametrize("status", [401, 400, 200])
def test_a_key_that_the_server_echoes_is_not_shown(status, server, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-hunter2")
    (verdict,) = server.ask([lambda _: (status, "Wrong key sk-hunter2")])
    assert "hunter2" not in verdict
