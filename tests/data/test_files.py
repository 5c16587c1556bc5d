"""Files, folders and data sets, as people really save them."""

import json

import datasets
import pytest
import tiny

from nemo_rl.data.files import Records
from nemo_rl.errors import UserError


def read(name, key="data.train"):
    return [record for _, record in Records(key, [str(name)])]


ROWS = [
    {"text": text, "reward": "1"} for text in ("007", "2020-01-01", "NA", "null", 'say "hi", é', "two\nlines\u2028")
]
QUOTED = 'text{0}reward\n007{0}1\n2020-01-01{0}1\nNA{0}1\nnull{0}1\n"say ""hi"", é"{0}1\n"two\nlines\u2028"{0}1\n{0}\n'
TEXTS = {
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS),
    "a [1].json": json.dumps(ROWS, indent=2),
    "a.csv": QUOTED.format(","),
    "A.TSV": QUOTED.format("\t"),
    "semicolons.csv": "\n" + QUOTED.format(";"),
    "tabs.csv": QUOTED.format("\t").replace("text\treward", " text \treward"),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_stays_text_however_the_file_was_saved(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(TEXTS[name], encoding=encoding, newline=newline)
    assert read(tmp_path / name) == ROWS


def test_reading_a_local_file_sends_nothing_out(tmp_path, monkeypatch):
    sessions = []
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(datasets.load, "get_session", lambda: sessions.append(None))
    assert len(read(tiny.write_jsonl(tmp_path / "a.jsonl", ROWS))) == len(ROWS)
    assert sessions == []


def test_parquet_and_patterns(tmp_path):
    for number in (1, 0):
        datasets.Dataset.from_list(ROWS[number::2]).to_parquet(tmp_path / f"{number}.parquet")
    assert read(f"{tmp_path}/*.parquet") == read(tmp_path) == ROWS[::2] + ROWS[1::2]


def test_a_folder_gives_each_setting_its_own_split(tmp_path):
    for name, rows in (("train", ROWS[:3]), ("validation", ROWS[3:])):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)
    (tmp_path / "README.md").write_text("Not data")
    assert (read(tmp_path), read(tmp_path, "data.eval")) == (ROWS[:3], ROWS[3:])
    splits = {"train": datasets.Dataset.from_list(ROWS[:2]), "test": datasets.Dataset.from_list(ROWS[2:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert (read(tmp_path / "saved"), read(tmp_path / "saved", "data.eval")) == (ROWS[:2], ROWS[2:])
    assert [record for _, record in Records("data.train", given=splits["train"])] == ROWS[:2]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no data files"),
        (["a.jsonl", "LICENSE.txt"], "may not be data"),
        (["test.jsonl"], "no train split, only: test"),
    ],
)
def test_a_doubtful_folder_is_refused(names, message, tmp_path):
    for name in names:
        tiny.write_jsonl(tmp_path / name, ROWS)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_a_hub_name_gives_its_config_and_split(monkeypatch):
    calls = []
    made = datasets.Dataset.from_list(ROWS)
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: calls.append((*names, split)) or made)
    assert read("owner/name:main@train[:5]") == read("owner/name", "data.eval") == ROWS
    assert calls == [("owner/name", "main", "train[:5]"), ("owner/name", "test")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"text": "é"}'.encode("cp1252"), "not UTF-8"),
        ("a.csv", "text,reward\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"text,reward\na,b,1\n", "line 2 has 3 values"),
        ("a.csv", b"text,text\na,b\n", "'text' comes twice"),
        ("a.tsv", b'text\treward\n"Fine" film\t1\n', "line 2 has a stray quote"),
        ("a.tsv", b'text\treward\n"open\t1\nnext\t0\n', "line 2 has a stray quote"),
        ("a.tsv", b'text\treward\n"open\t1\nshut"\t0\n', "line 2 has a stray quote"),
        ("a.tsv", b'reward\ttext\n1\t"open\n0\tshut"\n', "line 2 has a stray quote"),
        ("a.csv", b"text,reward\na,1\ntext,reward\n", "line 3 repeats the header"),
        ("a.json", b'\n[\n{"text": 1},\n{oops}]', "line 4 is not valid JSON"),
        ("a.parquet", b"no", "cannot read"),
        ("a.jsonl", b"", "has no rows"),
        ("a.csv", b"text,reward\n", "has no rows"),
    ],
)
def test_a_broken_file_is_refused_by_name(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        read(tmp_path / name)
    assert name in str(caught.value)
