"""The row formats: what a record says, recognised by its columns and checked. Nothing here knows of tokens."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nemo_rl.data import messages
from nemo_rl.data.messages import Chat
from nemo_rl.data.text import Cell
from nemo_rl.errors import UserError

type Values = Mapping[str, Any]

# OpenAI's names, for preference rows and from before tools.
_OPENAI_NAMES = {"preferred_output": "chosen", "non_preferred_output": "rejected", "functions": "tools"}
_NAMES = {"text", "prompt", "completion", "messages", "chosen", "rejected", "reward", "label", "tools", "system"}
_NAMES |= {"chat_template_kwargs", "conversations", "instruction", "input", "output", "history"}
_ALPACA = ("instruction", "input", "history")
_LABELS = {"true": 1.0, "1": 1.0, "1.0": 1.0, "false": 0.0, "0": 0.0, "0.0": 0.0}


class NoPrompt(UserError):
    """Most likely the prompt is in a column of another name."""


class Conversation(NamedTuple):
    """Chat messages, strings that alternate between prompt and completion, or the one string of a document."""

    turns: list[Any]
    columns: tuple[str, ...]  # those that it was read from
    given: int = 1  # the first so many turns are never trained
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}  # for the chat template

    @property
    def is_chat(self) -> bool:
        return isinstance(self.turns[0], dict)

    @property
    def trained(self) -> list[int]:
        """The numbers of the turns that are trained."""
        if not self.is_chat:
            return [number for number in range(1, len(self.turns), 2) if number >= self.given]
        later = enumerate(self.turns[self.given :], self.given)
        return [number for number, message in later if message["role"] == "assistant" and message.get("weight", 1)]

    def before_last_answer(self) -> "Conversation | None":
        answered = self.turns[-1]["role"] == "assistant" if self.is_chat else len(self.turns) % 2 == 0
        turns = self.turns[:-1] if answered else self.turns
        return self._replace(turns=turns) if turns and (self.is_chat or len(self.turns) > 1) else None

    def only_last_answer(self) -> "Conversation":
        """That is all after the last user turn, tool calls included. Weights on the messages decide otherwise."""
        if not self.is_chat:
            return self._replace(given=len(self.turns) - 1)
        if not self.trained or any("weight" in message for message in self.turns):
            return self
        asked = [number for number, message in enumerate(self.turns[: self.trained[-1]]) if message["role"] == "user"]
        return self._replace(given=max([self.given, *asked]))


def plain_name(column: Any) -> str:
    """Our name for a column, whatever its case and the spaces around it."""
    name = str(column).strip().lower()
    return _OPENAI_NAMES.get(name, name)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def known_columns(record: Values) -> dict[str, Any]:
    """The columns that we know and that have a value, under their plain names."""
    values: dict[str, Any] = {}
    for column, value in record.items():
        name = column if column in _NAMES else plain_name(column)
        if value is None or name not in _NAMES or (name != column and not is_blank(record.get(name))):
            continue
        if is_blank(values.get(name)):
            values[name] = value
        elif not is_blank(value):
            raise UserError(f"two of its columns could be {name}: {list(record)}. Remove one.")
    if isinstance(request := values.get("input"), Mapping) and "messages" in request:  # OpenAI's preference rows
        values |= {"prompt": request["messages"], "tools": request.get("tools") or []}
    return _without_blank_cells(values) if Cell in map(type, values.values()) else values


def _without_blank_cells(values: dict[str, Any]) -> dict[str, Any]:
    """A table cannot tell a missing value from an empty text. A blank is text only where the row's format needs it."""
    filled = {name for name, value in values.items() if not is_blank(value)}
    if filled & {"chosen", "rejected"}:
        needed = {"chosen", "rejected"}
    elif "instruction" in filled:
        needed = {"output"}
    elif filled & {"messages", "conversations", "text"} and not filled & {"prompt", "completion"}:
        needed = set()
    else:
        needed = {"prompt", "completion"} if "prompt" in values and "messages" not in filled else {"text"}
    return {name: value for name, value in values.items() if name in filled or name in needed}


def prompt(values: Values, templated: bool) -> Conversation | None:
    """A prompt that has columns of its own. `templated` is whether the model has a chat template."""
    if "prompt" in values:
        given = messages.text_or_chat(values["prompt"], "prompt")
        columns = ("prompt", "input") if isinstance(values.get("input"), Mapping) else ("prompt",)
        return Conversation([given] if isinstance(given, str) else given, columns)
    if "instruction" not in values or "messages" in values:
        return None
    request = "\n\n".join(filter(None, (string(values, "instruction"), string(values, "input"))))
    history = messages.structured(values.get("history") or [], "history")
    if not (
        isinstance(history, list) and all(isinstance(x, list) and list(map(type, x)) == [str] * 2 for x in history)
    ):
        raise UserError(f"history must be a list of [question, answer], not {history!r:.60}")
    texts = [*(text for pair in history for text in pair), request]
    return Conversation(as_chat(texts) if templated else ["".join(f"{text}\n\n" for text in texts)], _ALPACA)


def as_chat(texts: Sequence[str]) -> Chat:
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def answer(values: Values, templated: bool) -> Conversation | None:
    """The one conversation or document of a record; of a pair, the chosen one."""
    if "completion" in values:
        if (opening := prompt(values, templated)) is None:
            raise UserError("it has a completion but no prompt")
        return _joined(opening, messages.text_or_chat(values["completion"], "completion"), "completion")
    if whole := _conversation(values):
        unanswered = whole.is_chat and whole.turns[-1]["role"] != "assistant"
        if not (unanswered and "chosen" in values):
            return whole
    opening = prompt(values, templated)
    if "prompt" not in values and opening and "output" in values:
        return _joined(opening, string(values, "output"), "output")
    if both := pair(values, templated):
        return both[0]
    return Conversation([string(values, "text")], ("text",)) if opening is None and "text" in values else None


def pair(values: Values, templated: bool) -> tuple[Conversation, Conversation] | None:
    """The chosen and the rejected answer, after the same prompt. With none given, it is their shared prefix."""
    if "chosen" not in values or "rejected" not in values:
        return None
    chosen: Any = messages.text_or_chat(values["chosen"], "chosen")
    rejected: Any = messages.text_or_chat(values["rejected"], "rejected")
    if type(chosen) is not type(rejected):
        raise UserError("chosen and rejected must both be strings, or both be messages")
    if isinstance(chosen, list) and chosen[0]["role"] != "assistant":  # whole chats, which hold any prompt again
        shared = _shared(chosen, rejected) if chosen != rejected else len(chosen) - 1
        parted = [side[shared]["role"] for side in (chosen, rejected) if shared < len(side)]
        if chosen != rejected and (not shared or parted != ["assistant"] * 2):
            raise UserError(f"chosen and rejected must first differ in an assistant turn, not at message {shared + 1}")
        return Conversation(chosen, ("chosen",), shared), Conversation(rejected, ("rejected",), shared)
    opening = prompt(values, templated)
    if opening is None and (whole := _conversation(values)) and whole.is_chat:
        opening = whole.before_last_answer()
    if opening is None and isinstance(chosen, str):
        # The answers keep the word in which they part, and the space before it, as a tokenizer joins those.
        common = chosen[: _shared(chosen, rejected)]
        spaces = re.match(r"\S*\s*", common[::-1])
        assert spaces
        start = common[: len(common) - spaces.end()] or common
        chosen, rejected = chosen[len(start) :], rejected[len(start) :]
        opening = Conversation([start], ("chosen", "rejected")) if start else None
    if opening is None:
        raise NoPrompt("it has no prompt, and its two sides have no shared prefix")
    return _joined(opening, chosen, "chosen"), _joined(opening, rejected, "rejected")


def reward(values: Values) -> float | list[float]:
    """One number, or one for each assistant turn."""
    given = values.get("reward")
    listed = messages.structured(given, "reward") if not isinstance(given, str) or "[" in given else given
    return [_number(value) for value in listed] if isinstance(listed, list | tuple) else _number(given)


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or "_" in str(value):
        raise UserError(f"reward must be a finite number such as 0.5, not {value!r:.60}")
    return number


def label(values: Values) -> float:
    """1 for a desirable answer, and 0 for an undesirable one."""
    if (text := str(values.get("label")).strip().lower()) not in _LABELS:
        raise UserError(f"label must be true, false, 1 or 0, not {values.get('label')!r:.60}")
    return _LABELS[text]


def string(values: Values, column: str) -> str:
    if not isinstance(value := values.get(column, ""), str):
        raise UserError(f"{column} must be a string, not {value!r:.60}")
    return str(value)


def _joined(opening: Conversation, completion: str | Chat, column: str) -> Conversation:
    before, columns = opening.turns, (*opening.columns, column)
    if isinstance(completion, str) and not opening.is_chat:
        return Conversation([*before, completion], columns)
    before = before if opening.is_chat else as_chat(before)
    after = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    return Conversation(before + after, columns, len(before))


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their shared prefix."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _conversation(values: Values) -> Conversation | None:
    if (column := "messages" if "messages" in values else "conversations") not in values:
        return None
    turns = messages.structured(values[column], column)
    strings = isinstance(turns, list | tuple) and turns and all(isinstance(turn, str) for turn in turns)
    return Conversation(list(turns) if strings else messages.chat(turns, column), (column,))
