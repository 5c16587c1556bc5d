"""From records to tokens and masks."""

import shutil

import chats
import jobs
import numpy as np
import pytest
import tiny
from cases import case
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.rows import Reader
from nemo_rl.data.settings import DataSettings
from nemo_rl.data.text import numbered
from nemo_rl.errors import UserError
from nemo_rl.models.pretrained import PretrainedModel

CHAT = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(["hi", "yo", "why", "so"])]


def read(path, records, prompts=False, answers="scored", max_length=999, **options):
    settings = DataSettings(**{"format": "raw"} | options)
    reader = Reader(
        ChatEncoder.of(PretrainedModel(str(path))), prompts, None if prompts else answers, False, settings, max_length
    )
    readings = reader.read(list(numbered(records, "rows")))
    return [row for reading in readings for row in reading.rows or [reading.dropped]]


def marked(path, record, **options):
    """A row's episodes as text, with the chosen tokens in capitals."""
    (row,), tokenizer = read(path, [record | {"reward": 1}], **options), PretrainedModel(str(path)).tokenizer
    texts = []
    for episode in row.episodes:
        tokens = zip(tokenizer.convert_ids_to_tokens(episode.tokens.tolist()), episode.loss_mask, strict=True)
        texts.append("".join(token.upper() if chosen else token for token, chosen in tokens))
    return " | ".join(texts)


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
        ({"messages": ["ab", "c", "de", "f"]}, "abC</S>deF</S>"),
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
    assert scored.episodes[0].prompt.tolist() == bare.prompt_ids.tolist()
    assert (scored.episodes[0].tokens[0], scored.episodes[0].tokens.tolist().count(0)) == (0, 1)


def test_a_tokenizer_that_prepends_a_space_neither_adds_nor_loses_one(models, tmp_path):
    pieces = ["<s>", "<turn>", "</s>", "▁", "a", "b", "\n", "▁a", "▁b"]
    core = Tokenizer(BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    path = with_tokenizer(models["gpt2"], tmp_path, PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"))
    assert marked(path, {"prompt": "a", "completion": "b"}) == "▁aB</S>"
    assert marked(path, {"prompt": "a ", "completion": "b"}) == "▁a▁B</S>"
    encoder = ChatEncoder.of(PretrainedModel(str(path)))
    assert encoder.completion_text(np.array(encoder.encode("a")), [8, 4], ()) == " ba"
    assert encoder.stopper([" b"])([8])


@pytest.mark.parametrize("seed", range(5))
def test_a_completion_stops_at_the_first_token_that_completes_a_stop_string(seed, tmp_path):
    """The tokenizer has a token for each byte, so most of these characters take several."""
    encoder = ChatEncoder.of(PretrainedModel(tiny.save_chat_model(tmp_path, chats.template("qwen3"))))
    random, characters = np.random.default_rng(seed), list("ab é日😀\n")
    for _ in range(40):
        stops = ["".join(random.choice(characters, random.integers(1, 3))) for _ in range(2)]
        ids, stopped = encoder.encode("".join(random.choice(characters, 30))), encoder.stopper(stops)
        ends = range(1, len(ids) + 1)
        want = next((end for end in ends if any(stop in encoder.decode(ids[:end]) for stop in stops)), None)
        assert next((end for end in ends if stopped(ids[:end])), None) == want


ASKED = "<s><turn>u\nhi</s>\n<turn>a\n"
NO = {"role": "assistant", "content": "no"}
SHARED = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]


@pytest.mark.parametrize(
    ("record", "want"),
    [
        ({"conversations": SHARED}, f"{ASKED}YO</S>"),
        ({"conversations": SHARED, "system": "be"}, "<s><turn>s\nbe</s>\n<turn>u\nhi</s>\n<turn>a\nYO</S>"),
        ({"instruction": "hi", "input": "", "output": "yo", "text": "all of it"}, f"{ASKED}YO</S>"),
        ({"instruction": "h", "input": "i", "output": "yo"}, "<s><turn>u\nh\n\ni</s>\n<turn>a\nYO</S>"),
        (
            {"instruction": "why", "output": "so", "history": [["hi", "yo"]]},
            f"{ASKED}yo</s>\n<turn>u\nwhy</s>\n<turn>a\nSO</S>",
        ),
        ({" Prompt": "ab", "COMPLETION ": "c"}, "abC</S>"),
        ({"prompt": "hi", "messages": CHAT[:2]}, f"{ASKED}YO</S>"),
        ({"prompt": "ab", "chosen": "c", "rejected": "d"}, "abC</S>"),
    ],
)
def test_the_shapes_that_data_sets_come_in(record, want, models):
    assert marked(models["gpt2"], record, answers="plain") == want


@pytest.mark.parametrize(
    ("record", "want"),
    [
        ({"prompt": "a ", "chosen": "bc", "rejected": "bd"}, "a BC</S> | a BD</S>"),
        ({"chosen": "it is good", "rejected": "it is grim"}, "it is GOOD</S> | it is GRIM</S>"),
        ({"chosen": "abcx", "rejected": "abcy"}, "abcX</S> | abcY</S>"),
        ({"prompt": "", "chosen": "x", "rejected": "y"}, "<s>X</S> | <s>Y</S>"),
        ({"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": [NO]}, f"{ASKED}YO</S> | {ASKED}NO</S>"),
        ({"prompt": CHAT[:1], "chosen": "yo", "rejected": "no"}, f"{ASKED}YO</S> | {ASKED}NO</S>"),
        ({"chosen": CHAT[:2], "rejected": [CHAT[0], NO]}, f"{ASKED}YO</S> | {ASKED}NO</S>"),
        ({"prompt": "hi", "chosen": CHAT[:2], "rejected": [CHAT[0], NO]}, f"{ASKED}YO</S> | {ASKED}NO</S>"),
        ({"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": NO}, f"{ASKED}YO</S> | {ASKED}NO</S>"),
        (
            {"chosen": CHAT, "rejected": [*CHAT[:3], NO]},
            " | ".join(f"{ASKED}yo</s>\n<turn>u\nwhy</s>\n<turn>a\n{last}</S>" for last in ("SO", "NO")),
        ),
    ],
)
def test_a_pair_has_one_prompt_given_or_found(record, want, models):
    assert marked(models["gpt2"], record, answers="paired") == want
    ((chosen, rejected),) = [row.episodes for row in read(models["gpt2"], [record], answers="paired")]
    assert (chosen.prompt.tolist(), chosen.rejected, rejected.rejected) == (rejected.prompt.tolist(), False, True)


def test_a_pair_whose_prompt_has_another_name_is_not_trained_without_it(models):
    with pytest.raises(UserError, match=r"no shared prefix; its columns are \['question', 'chosen', 'rejected'\]"):
        read(models["gpt2"], [{"question": "why", "chosen": "so", "rejected": "no"}], answers="paired")


def test_a_reward_model_sees_all_that_the_template_writes(models):
    record = {"prompt": CHAT[:1], "chosen": "yo", "rejected": "no"}
    assert marked(models["gpt2"], record, answers="ranked") == f"{ASKED}YO</S>\n | {ASKED}NO</S>\n"


def test_labels_as_people_write_them(models):
    labels = [True, "TRUE", 1, "1", False, "false ", 0, 0.0]
    rows = read(models["gpt2"], [{"prompt": "a", "completion": "b", "label": x} for x in labels], answers="labelled")
    assert [row.episodes[0].reward for row in rows] == [1] * 4 + [0] * 4
    with pytest.raises(UserError, match="row 1: label must be true, false, 1 or 0, not -1"):
        read(models["gpt2"], [{"prompt": "a", "completion": "b", "label": -1}], answers="labelled")


def test_a_template_that_shows_reasoning_only_in_the_last_turn(models, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE.replace(
        "{{ m.content", "{{ '0' if loop.last and loop.index is even }}{{ m.content"
    )
    path = with_tokenizer(models["gpt2"], tmp_path, tokenizer)
    assert marked(path, {"messages": CHAT}) == f"{ASKED}0YO</S>{ASKED}yo</s>\n<turn>u\nwhy</s>\n<turn>a\n0SO</S>"


def test_a_model_with_no_template_can_be_given_one(models, tmp_path):
    path, row = shutil.copytree(models["gpt2"], tmp_path / "model"), {"messages": CHAT[:2]}
    (path / "chat_template.jinja").unlink()
    assert marked(path, {"instruction": "hi", "output": "yo"}) == "hi\n\nYO</S>"
    with pytest.raises(UserError, match=r"no chat template\. Give it one with model\.chat_template"):
        marked(path, row)
    (tmp_path / "chat.jinja").write_text(tiny.TEMPLATE)
    model = {"path": path, "chat_template": tmp_path / "chat.jinja"}
    jobs.fit(case("sft", models, model=model, train=[row]), tmp_path / "run")
    assert marked(tmp_path / "run/export", row) == f"{ASKED}YO</S>"


def test_shortening_takes_the_start_of_a_prompt_or_the_end_of_a_document(models):
    limits = {"max_length": 8, "shorten": True}
    assert marked(models["gpt2"], {"prompt": "abcdefghij", "completion": "k"}, **limits) == "afghijK</S>"
    assert marked(models["gpt2"], {"text": "abcdefghij"}, **limits) == "aBCDEFGH"
    pair = {"prompt": "abcdefghij", "chosen": "k", "rejected": "lmn"}
    assert marked(models["gpt2"], pair, answers="paired", **limits) == "ahijK</S> | ahijLMN</S>"
    (reason,) = read(models["gpt2"], [{"prompt": "abc", "completion": "defghijk", "reward": 1}], **limits)
    assert reason == "are longer than data.max_length=8 tokens"


def test_the_start_shows_a_row_and_counts_what_was_changed(models, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("nemo_rl.data.encoder.MAX_CHARACTERS", 100)
    answers = [("b\x1b", "c"), ("b", "b"), ("", "c"), ("b" * 101, "c"), ("b" * 9, "c"), ("d", "d")]
    rows = [{"prompt": "a", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    rows.append({"prompt": "a" * 9, "chosen": "b", "rejected": "c"})
    job = case("dpo", models, train=rows, eval=None, reward_fn=None, data={"max_length": 8, "shorten": True})
    for attempt in ("made", "cached"):
        jobs.fit(job, tmp_path / attempt)
        assert capsys.readouterr().out.splitlines()[:10] == [
            "data.train: 3 rows",
            "warning: 2 of 7 rows of data.train have equal chosen and rejected completions, and are left out. "
            "The first is data.train row 2.",
            "warning: 1 of 7 rows of data.train have more than 100 characters, and are left out. "
            "The first is data.train row 4.",
            "warning: 1 of 7 rows of data.train are longer than data.max_length=8 tokens, and are left out. "
            "The first is data.train row 5.",
            "warning: 1 of 7 rows of data.train have an empty completion. The first is data.train row 3.",
            "warning: 1 of 7 rows of data.train lose the start of their prompt to data.max_length=8. "
            "The first is data.train row 7.",
            "data.train: the plain strings of 3 rows stay raw text, with no chat template (data.format).",
            "The first row, with [[its trained tokens]] marked:",
            "  a[[b</s>]]",
            "  a[[c</s>]]",
        ]


def test_long_rows_are_dropped_and_counted_and_none_left_is_an_error(models, tmp_path, capsys):
    long, short = ({"prompt": "a" * size, "completion": "b", "reward": size} for size in (10, 2))
    job = case("ilql_full", models, eval=None, reward_fn=None, data={"max_length": 8})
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
        ({"messages": ["a", "b", "c"], "reward": 1}, "end with a completion"),
        ({"messages": CHAT[:1], "reward": 1}, "need an assistant turn"),
        ({"messages": [{"role": "user"}], "reward": 1}, "role and content"),
        ({"conversations": [{"from": "robot", "value": "a"}], "reward": 1}, "has the role 'robot'"),
        ({"Text": "a", "TEXT": "b", "reward": 1}, "two of its columns could be text"),
        ({"text": "a\ud83d", "reward": 1}, "half a character"),
        (3, "must be an object"),
    ],
)
def test_a_bad_row_is_named(record, message, models):
    with pytest.raises(UserError, match=f"rows row 2: .*{message}"):
        read(models["gpt2"], [{"text": "a", "reward": 1}, record])


def test_columns_can_be_renamed_and_the_rest_reach_rewards(models):
    (row,) = read(models["gpt2"], [{"question": "ab", "answer": 7}], True, columns={"prompt": "question"})
    assert (row.prompt, row.extra) == ("ab", {"question": "ab", "answer": 7})
