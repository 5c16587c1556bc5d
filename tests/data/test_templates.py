"""Every stock chat template of a text model that TRL ships, against `apply_chat_template`."""

import datetime
import re
from contextlib import suppress
from itertools import product

import pytest
import tiny
from chats import CALL, CHATS, FOLDER, TOOLS, answers, assistant, template, user
from transformers.utils.chat_template_utils import render_jinja_template

from nemo_rl.data.rows import Reader
from nemo_rl.errors import UserError

FOR_IMAGES = ("idefics", "llava", "smolvlm")  # which take content only as a list of parts
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.startswith(FOR_IMAGES))


def served(tokenizer, row, end, as_text=False):
    """The prompt that a server makes of the first messages. DeepSeek's templates take arguments as JSON text."""
    chat = row["messages"][:end]
    options = {"tools": row.get("tools"), "add_generation_prompt": True, **row.get("chat_template_kwargs", {})}
    if as_text and any("tool_calls" in message for message in chat):
        # Some also need a content of None, which `apply_chat_template` would remove.
        for arguments, content in product(({"city": "Lima"}, '{"city": "Lima"}'), ("", None)):
            call = CALL | {"function": CALL["function"] | {"arguments": arguments}}
            changed = [chat[0], assistant(content, tool_calls=[call]), *chat[2:]]
            with suppress(TypeError):
                ((text,), _) = render_jinja_template(
                    [changed], chat_template=tokenizer.chat_template, **options, **tokenizer.special_tokens_map
                )
                if '{"city": "Lima"}' in text:
                    return tokenizer(text).input_ids
    return tokenizer.apply_chat_template(chat, return_dict=False, **options)


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_trained_whole_after_the_prompt_that_is_served(name):
    encoder = tiny.encoder(template(name))
    tokenizer, as_text = encoder.tokenizer, name.startswith(("deepseek_r1", "deepseekv3"))
    for kind, (row, wanted) in CHATS.items():
        places = [number for number, message in enumerate(row["messages"]) if message["role"] == "assistant"]
        try:
            ((episode,),) = [made.episodes for made in Reader(encoder, answers="plain").all([("row", row)])]
        except UserError as error:
            if "refused it" in str(error):
                with pytest.raises(Exception, match=re.escape(str(error).partition("refused it: ")[2])):
                    for end in range(places[0], len(row["messages"]) + 1):
                        served(tokenizer, row, end, as_text)
                assert kind in ("system", "tools"), error
            else:
                assert kind == "tools" and "cannot show the tool calls" in str(error), error
                assert "Lima" not in tokenizer.decode(served(tokenizer, row, 2, as_text))
            continue
        for place, texts, (context, answer) in zip(places, wanted, answers(episode), strict=True):
            assert tokenizer.decode(context) == tokenizer.decode(served(tokenizer, row, place, as_text)), kind
            assert context == served(tokenizer, row, place, as_text), kind
            text = tokenizer.decode(answer)
            assert re.search(".*".join(map(re.escape, texts)), text, re.S), (kind, text)
            assert kind == "tools" or all(text.count(part) == 1 for part in texts), (kind, text)
            assert [token in encoder.chat_stop_ids for token in answer] == [False] * (len(answer) - 1) + [True], (
                kind,
                text,
            )
            turn = tokenizer.decode(context).rpartition("?")[2] + text
            assert turn.count("<think>") <= turn.count("</think>"), (kind, turn)


def trained(name, row, **options):
    encoder = tiny.encoder(template(name), **options)
    ((episode,),) = [made.episodes for made in Reader(encoder, answers="plain").all([("row", row)])]
    return [encoder.decode(answer) for _, answer in answers(episode)], episode


@pytest.mark.parametrize(
    ("name", "chat", "want", "sequences"),
    [
        (
            "qwen2_5",
            "tools",
            [
                '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Lima"}}\n</tool_call><|im_end|>',
                "Mild.<|im_end|>",
            ],
            1,
        ),
        ("qwen3", "no thinking", ["Hello.<|im_end|>"], 1),
        (
            "qwen3_thinking_2507",
            "reasoning field",
            ["Add them.\n</think>\n\nFour.<|im_end|>", "Multiply.\n</think>\n\nNine.<|im_end|>"],
            2,
        ),
        ("mistral_7b_v0_3", "system", [" Hello.</s>", " Me.</s>"], 2),
        ("mistral_nemo", "system", ["Hello.</s>", "Me.</s>"], 2),
        ("llama3_1", "system", ["Hello.<|eot_id|>", "Me.<|eot_id|>"], 1),
        ("glm4moe", "plain", ["\n<think></think>\nHello.<|user|>"], 1),
        ("phi3", "system", ["Hello.<|end|>", "Me.<|end|>"], 1),
        (
            "deepseek_r1_distill",
            "inline reasoning",
            [f"Add them.\n</think>\n\nFour.{tiny.DEEPSEEK_EOS}", f"Multiply.</think>Nine.{tiny.DEEPSEEK_EOS}"],
            2,
        ),
        (
            "deepseek_r1_distill_v2",
            "inline reasoning",
            [
                f"<think>\nAdd them.\n</think>\n\nFour.{tiny.DEEPSEEK_EOS}",
                f"<think>Multiply.</think>Nine.{tiny.DEEPSEEK_EOS}",
            ],
            2,
        ),
    ],
)
def test_the_answers_of_popular_models_to_the_letter(name, chat, want, sequences):
    texts, episode = trained(name, CHATS[chat][0])
    assert (texts, len(episode.starts) + 1) == (want, sequences)


def test_a_base_models_answers_end_in_the_end_of_turn_token():
    assert trained("qwen2_5_base", CHATS["system"][0], base=True)[0] == ["Hello.<|im_end|>", "Me.<|im_end|>"]


def test_a_template_is_told_the_runs_date():
    encoder = tiny.encoder(template("llama3_2"), date=datetime.date(2001, 2, 3))
    (row,) = Reader(encoder, prompts=True).all([("row", {"prompt": [user("Hi?")]})])
    assert "Today Date: 03 Feb 2001" in row.prompt_text


def test_text_that_a_template_drops_beside_a_call_is_refused():
    row = {"messages": [user("Weather?"), assistant("Let me look.", tool_calls=[CALL])], "tools": TOOLS}
    with pytest.raises(UserError, match="row: the chat template drops the content of message 2 beside a tool call"):
        trained("llama3_1", row)
