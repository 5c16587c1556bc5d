"""Encoding once: in parallel, into a cache, and with a share held out."""

import datetime
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import datasets
import jobs
import pytest
import tiny
from cases import case

import nemo_rl
from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.files import Records
from nemo_rl.data.rows import Reader
from nemo_rl.data.settings import DataSettings
from nemo_rl.data.store import prepare
from nemo_rl.errors import UserError
from nemo_rl.models.pretrained import PretrainedModel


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
    monkeypatch.setattr(ChatEncoder, "__reduce__", lambda self: 1 / 0, raising=False)  # it is never pickled
    records = Records("data.train", given=tiny.answered(count))
    reader = Reader(ChatEncoder.of(PretrainedModel(models["gpt2"])), not answers, answers)
    two = prepare(records, reader, 2)
    shutil.rmtree(next(cache.iterdir()))
    assert contents(two) == [row.content for row in reader.all(records)]
    assert two.fingerprint == prepare(records, reader).fingerprint


def test_a_bad_row_is_named_from_a_worker_and_nothing_is_cached(models, cache):
    rows = [*tiny.answered(700), {"prompt": 7}]
    with pytest.raises(UserError, match="data.train row 701: prompt must be"):  # noqa: RUF043
        prepare(Records("data.train", given=rows), Reader(ChatEncoder.of(PretrainedModel(models["gpt2"])), True), 2)
    assert list(cache.iterdir()) == []


def test_the_cache_follows_the_data_the_tokenizer_the_template_and_the_limits(models, tmp_path, cache, monkeypatch):
    path, chat = tmp_path / "rows.jsonl", [{"role": "user", "content": "ab"}]
    other = shutil.copytree(models["gpt2"], tmp_path / "other")
    tiny.tokenizer(tiny.TOKENS[:3] + tiny.TOKENS[:2:-1]).save_pretrained(other)

    def made(answer="c", model=models["gpt2"], template=None, max_length=99, **settings):
        tiny.write_jsonl(path, [{"prompt": chat, "completion": answer}])
        reader = Reader(
            ChatEncoder.of(PretrainedModel(str(model), template)),
            answers="plain",
            max_length=max_length,
            settings=DataSettings(**settings),
        )
        return prepare(Records("data.train", [str(path)]), reader).fingerprint

    changed = [made("d"), made(model=other), made(template=f"x{tiny.TEMPLATE}"), made(max_length=9, shorten=True)]
    first = made()
    assert len({first, *changed}) == len(list(cache.iterdir())) == 5
    monkeypatch.setattr(Reader, "read", lambda *_: 1 / 0)
    assert made() == made(model=models["llama"]) == first


def test_memory_does_not_follow_the_file(models, tmp_path):
    reader, peaks = Reader(ChatEncoder.of(PretrainedModel(models["gpt2"])), prompts=True), []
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
    assert (len(data.eval_rows), data.statistics.size, len(held), len(trained), held & trained) == (
        30,
        90,
        10,
        30,
        set(),
    )
    assert jobs.metrics(tmp_path / "run")[0]["eval/loss"] == pytest.approx(0.693147)
    assert len(tiny.read_jsonl(tmp_path / "run/completions/step_3.jsonl")) == 5
    with pytest.raises(UserError, match="the training data"):
        jobs.fit(job | {"data": {"holdout": 0.5}}, tmp_path / "run")
    with pytest.raises(UserError, match="leaves none of the 1 prompts"):
        jobs.fit(job | {"train": rows[::40]}, tmp_path / "one")
    with pytest.raises(UserError, match="Remove one of the two"):
        nemo_rl.DataModule(rows, rows, holdout=0.1)


def test_the_cache_holds_values_that_json_has_no_type_for(models, tmp_path, cache):
    rows = [{"prompt": prompt * 20, "day": datetime.date(2020, 1, 2), "raw": b"\xff"} for prompt in tiny.prompts(200)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    encoder = ChatEncoder.of(PretrainedModel(models["gpt2"]))
    store = prepare(Records("data.train", [str(tmp_path / "a.parquet")]), Reader(encoder, prompts=True))
    assert store[7].extra == {"day": datetime.date(2020, 1, 2), "raw": b"\xff"}
    given = [{"prompt": "a", "any": range(3)}]
    assert prepare(Records("data.train", given=given), Reader(encoder, prompts=True))[0].extra == {"any": range(3)}


def test_the_least_recently_used_entries_go_when_the_cache_is_too_large(models, cache, monkeypatch):
    reader = Reader(ChatEncoder.of(PretrainedModel(models["gpt2"])), answers="plain")
    sets = [Records("data.train", given=tiny.answered(count)) for count in (200, 201, 202)]
    prepare(sets[0], reader)
    (oldest,) = cache.iterdir()
    in_use = prepare(sets[1], reader)
    monkeypatch.setenv("NEMO_RL_CACHE_GIB", str(2.5 * sum(path.stat().st_size for path in oldest.iterdir()) / 2**30))
    prepare(sets[0], reader)
    prepare(sets[2], reader)
    assert len(list(cache.iterdir())) == 2 and oldest.exists() and len(contents(in_use)) == 201


@pytest.mark.parametrize("name", ["rows", "index", "about.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_damaged_entry_is_filled_again(name, damage, models, cache):
    records, reader = (
        Records("data.train", given=tiny.answered()),
        Reader(ChatEncoder.of(PretrainedModel(models["gpt2"])), True),
    )
    want = contents(prepare(records, reader))
    damage(next(cache.iterdir()) / name)
    assert contents(prepare(records, reader)) == want


_FILLING = """
import pathlib, sys, time
from nemo_rl import storage
from nemo_rl.data import cache
storage.cache = lambda kind: pathlib.Path(sys.argv[1])
cache.fetch("key", lambda folder: (print(flush=True), time.sleep(60)), lambda folder: folder.stat())
"""


def test_what_a_killed_fill_leaves_is_cleared_and_a_live_one_is_left_alone(models, cache):
    records, reader = (
        Records("data.train", given=tiny.answered()),
        Reader(ChatEncoder.of(PretrainedModel(models["gpt2"])), True),
    )
    with subprocess.Popen([sys.executable, "-c", _FILLING, cache], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        prepare(records, reader)
        assert len(list(cache.glob(".*"))) == 1
        other.kill()
    prepare(records, reader)
    assert list(cache.glob(".*")) == []
