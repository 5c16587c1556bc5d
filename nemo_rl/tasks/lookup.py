"""Name the colour in a box.

The prompt gives only the box, and the colours differ in each row, so only a tool can tell.
"""

import random
from itertools import product
from pathlib import Path
from typing import Any

from nemo_rl.data.drafts import Answers
from nemo_rl.errors import UserError
from nemo_rl.tasks import Task
from nemo_rl.tasks.small_model import make_model

BOXES, COLOURS = ("A", "B", "C"), ("red", "green", "blue", "white")
_HELD_OUT = 48

_END = "<end>"
_CALL = '<tool_call>{"name": "open_box", "arguments": {"box": "', '"}}</tool_call>'
_TOKENS = [
    _END,
    "<user>",
    "<assistant>",
    "<tool>",
    "<tools>",
    "What is in box ",
    "?",
    "open_box",
    *_CALL,
    *BOXES,
    *COLOURS,
]
_TEMPLATE = (
    "{% if tools %}<tools>{% for tool in tools %}{{ tool.function.name }}{% endfor %}{% endif %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_CONFIG = {
    "model_type": "llama",
    "max_position_embeddings": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


class Boxes:
    def reset(self, contents: list[str], **_: Any) -> None:
        self._contents = dict(zip(BOXES, contents, strict=True))

    def open_box(self, box: str) -> str:
        """Tells the colour in a box.

        Args:
            box: The letter of the box.
        """
        return self._contents.get(box, "?")


def correct(outputs: list[str], answer: list[str]) -> list[float]:
    return [float(output == right) for output, right in zip(outputs, answer, strict=True)]


def _questions() -> list[dict[str, Any]]:
    rows = [
        {"prompt": f"What is in box {box}?", "contents": list(contents), "answer": contents[number]}
        for contents in product(COLOURS, repeat=len(BOXES))
        for number, box in enumerate(BOXES)
    ]
    random.Random(0).shuffle(rows)
    return rows


def _guesses(count: int = 1000) -> list[str]:
    """Half name a colour at random. The others open a box, mostly a wrong one, and name the colour in that."""
    rng, made = random.Random(0), []
    for number in range(count):
        asked, colour = rng.choice(BOXES), rng.choice(COLOURS)
        (opened,) = rng.choices(BOXES, [6 if box == BOXES[BOXES.index(asked) - 1] else 1 for box in BOXES])
        call = f"{_CALL[0]}{opened}{_CALL[1]}<end><tool>{colour}<end><assistant>" * (number % 2)
        made.append(f"<tools>open_box<user>What is in box {asked}?<end><assistant>{call}{colour}<end>")
    return made


def _tokenizer() -> Any:
    """Each of the task's phrases is one token, and any other text is spelled out."""
    from tokenizers import AddedToken, Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({chr(code): code - 32 for code in range(32, 127)}, merges=[]))
    letters.decoder = decoders.Fuse()
    letters.add_tokens([AddedToken(token, normalized=False) for token in _TOKENS if len(token) > 1])
    return PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE)


class Lookup(Task):
    def sample(self, answers: Answers | None) -> list[Any]:
        if answers:
            raise UserError("task=lookup has only prompts: use an online algorithm, or set data.train")
        return _questions()[_HELD_OUT:]

    def eval(self) -> list[Any]:
        return _questions()[:_HELD_OUT]

    def model(self, home: Path, seed: int, role: str, weights: bool) -> str:
        """A small Llama that can write a call and read its result, but does no better than chance."""
        tokenizer = _tokenizer()
        ids = {
            "vocab_size": len(tokenizer),
            "bos_token_id": tokenizer.eos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        }
        return make_model(
            home / f"guesser-{seed}", _CONFIG | ids, _tokenizer, seed if weights else None, _guesses(), 300
        )


TASK = Lookup()
