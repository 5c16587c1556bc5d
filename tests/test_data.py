"""From files to tokens and masks."""

import json
import shutil

import datasets
import jobs
import pytest
import tiny
from cases import case
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from nemo_rl.data import files
from nemo_rl.data.codec import Codec
from nemo_rl.data.rows import Reader, fingerprint
from nemo_rl.errors import UserError
from nemo_rl.models.source import Source

CHAT = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(["hi", "yo", "why", "so"])]


def read(path, records, prompts=False, processes=1, **changes):
    options = {"max_length": 64, "reply_length": 0, "columns": {}} | changes
    return Reader(Codec(Source(str(path))), prompts, not prompts, **options).read(
        files.numbered(records, "rows"), processes
    )


def marked(path, record):
    """An episode's tokens as text, with the chosen ones in capitals."""
    (row,) = read(path, [record | {"reward": 1}])
    tokens = Source(str(path)).tokenizer.convert_ids_to_tokens(row.episode.tokens.tolist())
    return "".join(token.upper() if chosen else token for token, chosen in zip(tokens, row.episode.chosen, strict=True))


def with_tokenizer(base, folder, tokenizer):
    tokenizer.save_pretrained(shutil.copytree(base, folder / "model"))
    return folder / "model"


@pytest.mark.parametrize(
    ("record", "want"),
    [
        ({"prompt": "ab", "completion": "c"}, "abC</S>"),  # the pad id is the EOS id
        ({"prompt": "ab", "completion": "cde</s>"}, "abCDE</S>"),
        ({"prompt": "ab", "completion": ""}, "ab</S>"),
        ({"prompt": "", "completion": "c"}, "<s>C</S>"),
        ({"text": "abc"}, "aBC</S>"),
        ({"text": ""}, "<s></S>"),
        ({"messages": ["ab", "c", "de", "f"]}, "abCdeF</S>"),
        ({"messages": CHAT}, "<s><turn>u\nhi</s>\n<turn>a\nYO</S>\n<turn>u\nwhy</s>\n<turn>a\nSO</S>"),
        ({"messages": CHAT[:3]}, "<s><turn>u\nhi</s>\n<turn>a\nYO</S>"),
        ({"prompt": CHAT[:1], "completion": "yo"}, "<s><turn>u\nhi</s>\n<turn>a\nYO</S>"),
        (
            {"prompt": CHAT[:3], "completion": CHAT[3:]},
            "<s><turn>u\nhi</s>\n<turn>a\nyo</s>\n<turn>u\nwhy</s>\n<turn>a\nSO</S>",
        ),
    ],
)
def test_only_answers_and_their_ends_are_chosen(record, want, models):
    assert marked(models["gpt2"], record) == want


@pytest.mark.parametrize("prompt", ["ab", "<s>ab", "", CHAT[:1]])
def test_one_bos_and_the_same_prompt_ids_for_training_and_decoding(prompt, models, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    path = with_tokenizer(models["gpt2"], tmp_path, tokenizer)
    (scored,), (bare,) = (
        read(path, [{"prompt": prompt, "completion": "c", "reward": 1}]),
        read(path, [{"prompt": prompt}], True),
    )
    assert scored.episode.prompt.tolist() == bare.prompt_ids.tolist()
    assert (scored.episode.tokens[0], scored.episode.tokens.tolist().count(0)) == (0, 1)


def test_a_tokenizer_that_prepends_a_space_neither_adds_nor_loses_one(models, tmp_path):
    pieces = ["<s>", "<turn>", "</s>", "▁", "a", "b", "\n", "▁a", "▁b"]
    core = Tokenizer(BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    path = with_tokenizer(models["gpt2"], tmp_path, PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"))
    assert marked(path, {"prompt": "a", "completion": "b"}) == "▁aB</S>"
    assert marked(path, {"prompt": "a ", "completion": "b"}) == "▁a▁B</S>"
    codec = Codec(Source(str(path)))
    assert codec.reply(codec.prompt("a")[1], [8, 4], ()) == " ba"
    assert codec.stopper([" b"])([8])


def test_two_processes_give_the_same_rows_in_the_same_order(models):
    one, two = (read(models["gpt2"], tiny.dialogues(600), processes=count) for count in (1, 2))
    assert fingerprint(one) == fingerprint(two) != fingerprint(one[::-1])


def test_long_rows_are_dropped_and_counted_and_none_left_is_an_error(models, tmp_path, capsys):
    long, short = ({"prompt": "a" * size, "completion": "b", "reward": size} for size in (10, 2))
    job = case("ilql_tied", models, eval=None, reward_fn=None, data={"max_length": 8})
    jobs.fit(job | {"train": [long, short]}, tmp_path / "some")
    assert "1 of 2 rows of data.train are longer than data.max_length=8" in capsys.readouterr().out
    assert [(row["train/episodes"], row["train/updates"]) for row in jobs.metrics(tmp_path / "some")] == [(1, 1)] * 3
    with pytest.raises(UserError, match=r"all 1 rows of data\.train are longer"):
        jobs.fit(job | {"train": [long]}, tmp_path / "none")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"txt": "a", "reward": 1}, r"columns are \['txt', 'reward'\]"),
        ({"text": "a"}, "it has no reward"),
        ({"text": "a", "reward": float("nan")}, "finite number"),
        ({"text": "a", "reward": "1,5"}, "finite number"),
        ({"text": "a", "reward": None}, "finite number"),
        ({"text": 7, "reward": 1}, "text must be a string"),
        ({"completion": "a", "reward": 1}, "no prompt"),
        ({"messages": ["a", "b", "c"], "reward": 1}, "end with an answer"),
        ({"messages": CHAT[:1], "reward": 1}, "need an assistant turn"),
        ({"messages": [{"role": "user"}], "reward": 1}, "role and content"),
        (3, "must be an object"),
    ],
)
def test_a_bad_row_is_named(record, message, models):
    with pytest.raises(UserError, match=f"rows row 2: .*{message}"):
        read(models["gpt2"], [{"text": "a", "reward": 1}, record])


def test_columns_can_be_renamed_and_the_rest_reach_rewards(models):
    (row,) = read(models["gpt2"], [{"question": "ab", "answer": 7}], True, columns={"prompt": "question"})
    assert (row.prompt, row.extra) == ("ab", {"question": "ab", "answer": 7})


ROWS = [{"text": text, "reward": "1"} for text in ("007", "2020-01-01", "NA", 'say "hi", é', "two\nlines\u2028")]
QUOTED = 'text{0}reward\n007{0}1\n2020-01-01{0}1\nNA{0}1\n"say ""hi"", é"{0}1\n"two\nlines\u2028"{0}1\n{0}\n'
TEXTS = {
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS),
    "a [1].json": json.dumps(ROWS, indent=2),
    "a.csv": QUOTED.format(","),
    "A.TSV": QUOTED.format("\t"),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_stays_text_however_the_file_was_saved(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(TEXTS[name], encoding=encoding, newline=newline)
    (path,) = files.resolve([str(tmp_path / name)], "data.train")
    assert [record for _, record in files.read(path, "train")] == ROWS


def test_reading_a_local_file_sends_nothing_out(tmp_path, monkeypatch):
    sessions = []
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(datasets.load, "get_session", lambda: sessions.append(None))
    assert len(files.read(tiny.write_jsonl(tmp_path / "a.jsonl", ROWS), "train")) == len(ROWS)
    assert sessions == []


def test_parquet_and_patterns(tmp_path):
    for number in (1, 0):
        datasets.Dataset.from_list(ROWS[number::2]).to_parquet(tmp_path / f"{number}.parquet")
    paths = files.resolve([f"{tmp_path}/*.parquet"], "data.train")
    assert [record for path in paths for _, record in files.read(path, "train")] == ROWS[::2] + ROWS[1::2]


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
        ("a.parquet", b"no", "cannot read"),
        ("a.jsonl", b"", "has no rows"),
        ("a.csv", b"text,reward\n", "has no rows"),
    ],
)
def test_a_broken_file_is_refused_by_name(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        files.read(str(tmp_path / name), "train")
    assert name in str(caught.value)
