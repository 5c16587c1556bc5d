"""Encoding once: in parallel, into a cache, and with a share held out."""

import shutil
import tracemalloc

import jobs
import pytest
import tiny
from cases import case

import nemo_rl
from nemo_rl.data.codec import Codec
from nemo_rl.data.files import Records
from nemo_rl.data.rows import Reader
from nemo_rl.data.store import prepare
from nemo_rl.errors import UserError
from nemo_rl.models.source import Source


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (folder := tmp_path / "cache").mkdir()
    monkeypatch.setattr("nemo_rl.storage.cache", lambda kind: folder)
    return folder


def contents(store):
    return [store[number].content for number in range(len(store))]


@pytest.mark.parametrize("count", [2, 2100])
@pytest.mark.parametrize("answers", [None, "plain", "labelled", "paired", "ranked"])
def test_two_processes_give_the_same_rows_in_the_same_order(count, answers, models, cache, monkeypatch):
    monkeypatch.setattr(Codec, "__reduce__", lambda self: 1 / 0, raising=False)  # it is never pickled
    records = Records("data.train", given=tiny.answered(count))
    reader = Reader(Codec(Source(models["gpt2"])), not answers, answers)
    two = prepare(records, reader, 2)
    shutil.rmtree(next(cache.iterdir()))
    assert contents(two) == [row.content for row in reader.all(records)]
    assert two.fingerprint == prepare(records, reader).fingerprint


def test_a_bad_row_is_named_from_a_worker_and_nothing_is_cached(models, cache):
    rows = [*tiny.answered(700), {"prompt": 7}]
    with pytest.raises(UserError, match="data.train row 701: prompt must be"):  # noqa: RUF043
        prepare(Records("data.train", given=rows), Reader(Codec(Source(models["gpt2"])), True), 2)
    assert list(cache.iterdir()) == []


def test_the_cache_follows_the_data_the_tokenizer_the_template_and_the_limits(models, tmp_path, cache, monkeypatch):
    path, chat = tmp_path / "rows.jsonl", [{"role": "user", "content": "ab"}]
    other = shutil.copytree(models["gpt2"], tmp_path / "other")
    tiny.tokenizer(tiny.TOKENS[:3] + tiny.TOKENS[:2:-1]).save_pretrained(other)

    def made(answer="c", model=models["gpt2"], template=None, **limits):
        tiny.write_jsonl(path, [{"prompt": chat, "completion": answer}])
        reader = Reader(Codec(Source(str(model), template)), answers="plain", **limits)
        return prepare(Records("data.train", [str(path)]), reader).fingerprint

    changed = [made("d"), made(model=other), made(template=f"x{tiny.TEMPLATE}"), made(max_length=9, shorten=True)]
    first = made()
    assert len({first, *changed}) == len(list(cache.iterdir())) == 5
    monkeypatch.setattr(Reader, "read", lambda *_: 1 / 0)
    assert made() == made(model=models["llama"]) == first


def test_memory_does_not_follow_the_file(models, tmp_path):
    reader, peaks = Reader(Codec(Source(models["gpt2"])), prompts=True), []
    for count in (10, 3000, 9000):  # the first only imports
        rows = [{"prompt": "ab", "note": f"{number:0900}"} for number in range(count)]
        records = Records("data.train", [tiny.write_jsonl(tmp_path / f"{count}.jsonl", rows)])
        tracemalloc.start()
        assert len(prepare(records, reader)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_holdout_shares_no_prompt_with_training_and_is_part_of_the_run(models, tmp_path):
    rows = [row | {"prompt": f"p{number % 40}"} for number, row in enumerate(tiny.answered(120))]
    job = case("dpo", models, train=rows, eval=None, reward_fn=None, data={"holdout": 0.25, "eval_replies": 5})
    data = jobs.fit(job, tmp_path / "run").trainer.datamodule
    held = {row.episodes[0].prompt.tobytes() for row in data.eval_rows}
    trained = {data.store[number].episodes[0].prompt.tobytes() for number in data._numbers}
    assert (len(data.eval_rows), data.facts.size, len(held), len(trained), held & trained) == (30, 90, 10, 30, set())
    assert jobs.metrics(tmp_path / "run")[0]["eval/loss"] == pytest.approx(0.693147)
    assert len(tiny.read_jsonl(tmp_path / "run/completions/step_3.jsonl")) == 5
    with pytest.raises(UserError, match="the training data"):
        jobs.fit(job | {"data": {"holdout": 0.5}}, tmp_path / "run")
    with pytest.raises(UserError, match="leaves none of the 1 prompts"):
        jobs.fit(job | {"train": rows[::40]}, tmp_path / "one")
    with pytest.raises(UserError, match="Remove one of the two"):
        nemo_rl.DataModule(rows, rows, holdout=0.1)
