"""What a record says, recognised by its columns and checked. Nothing here knows of tokens."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl.data.codec import Chat
from nemo_rl.errors import UserError

Values = Mapping[str, Any]

_NAMES = {"text", "prompt", "completion", "messages", "chosen", "rejected", "reward", "label"}
_NAMES |= {"conversations", "system", "instruction", "input", "output", "history"}
_SPEAKERS = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_LABELS = {"true": 1.0, "1": 1.0, "1.0": 1.0, "false": 0.0, "0": 0.0, "0.0": 0.0}


@dataclass(frozen=True)
class Said:
    """Chat messages, of which the first `given` are never trained; strings that alternate; or one document."""

    turns: list[Any]
    given: int = 1

    @property
    def is_chat(self) -> bool:
        return isinstance(self.turns[0], dict)

    @property
    def prompt(self) -> str | Chat | None:
        """All that comes before the last answer."""
        turns = self.turns
        if self.is_chat:
            return (turns[:-1] if turns[-1]["role"] == "assistant" else turns) or None
        return "".join(turns[: len(turns) - 1 + len(turns) % 2]) if len(turns) > 1 else None


def with_plain_names(values: Values) -> Values:
    """Adds each column that we know under its plain name, if it has other case or spaces around it."""
    found: dict[str, Any] = {}
    for name in values.keys() - _NAMES:
        if (plain := str(name).strip().lower()) in _NAMES and plain not in values:
            if plain in found:
                raise UserError(f"two of its columns could be {plain}: {list(values)}. Remove one.")
            found[plain] = values[name]
    return {**values, **found} if found else values


def prompt(values: Values, templated: bool) -> str | Chat | None:
    """A prompt that has columns of its own. `templated` is whether the model has a chat template."""
    if values.get("prompt") is not None or values.get("instruction") is None or values.get("messages"):
        return _content(values, "prompt")
    request = "\n\n".join(filter(None, (_string(values, "instruction"), _string(values, "input"))))
    history = values.get("history") or []
    if not (
        isinstance(history, list) and all(isinstance(x, list) and list(map(type, x)) == [str] * 2 for x in history)
    ):
        raise UserError(f"history must be a list of [question, answer], not {history!r:.60}")
    texts = [*(text for exchange in history for text in exchange), request]
    chat = _system(values) + [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    return chat if templated else "".join(f"{message['content']}\n\n" for message in chat)


def answer(values: Values, templated: bool) -> Said | None:
    """The one conversation or document of a record; of a pair, the chosen one."""
    opening = prompt(values, templated)
    if values.get("completion") is not None:
        if opening is None:
            raise UserError("it has a completion but no prompt")
        return _joined(opening, _content(values, "completion"))
    if messages := _conversation(values):
        unanswered = isinstance(messages[-1], dict) and messages[-1]["role"] != "assistant"
        if not (unanswered and values.get("chosen")):
            return Said(messages)
    if values.get("prompt") is None and opening is not None and values.get("output") is not None:
        return _joined(opening, _string(values, "output"))
    if both := pair(values, templated):
        return both[0]
    return Said([_string(values, "text")]) if opening is None and values.get("text") is not None else None


def pair(values: Values, templated: bool) -> tuple[Said, Said] | None:
    """The chosen and the rejected answer, after the same prompt. With none given, it is their common start."""
    if values.get("chosen") is None or values.get("rejected") is None:
        return None
    chosen, rejected, opening = _content(values, "chosen"), _content(values, "rejected"), prompt(values, templated)
    if type(chosen) is not type(rejected):
        raise UserError("chosen and rejected must both be strings, or both be messages")
    if isinstance(chosen, list) and chosen[0]["role"] != "assistant":  # whole chats, which hold any prompt again
        shared = _shared(_spoken(chosen[:-1]), _spoken(rejected[:-1]))
        if not shared or {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
            raise UserError("chosen and rejected must be the same up to an assistant turn")
        return Said(chosen, shared), Said(chosen[:shared] + rejected[shared:], shared)
    if opening is None and (messages := _conversation(values)) and isinstance(messages[0], dict):
        opening = Said(messages).prompt
    if opening is None and isinstance(chosen, str):
        # The answers keep the word in which they part, and the space before it, as a tokenizer joins those.
        common = chosen[: _shared(chosen, rejected)]
        spaces = re.match(r"\S*\s*", common[::-1])
        assert spaces
        opening = common[: len(common) - spaces.end()] or common
        chosen, rejected = chosen[len(opening) :], rejected[len(opening) :]
        opening = opening or None
    if opening is None:
        raise UserError(
            f"it has no prompt, and its answers have no common start; its columns are {list(values)}. "
            "Name the prompt's with data.columns.prompt=..."
        )
    return _joined(opening, chosen), _joined(opening, rejected)


def reward(values: Values) -> float:
    try:
        number = float(_required(values, "reward"))
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or "_" in str(values["reward"]):
        raise UserError(f"reward must be a finite number such as 0.5, not {values['reward']!r:.60}")
    return number


def label(values: Values) -> float:
    """1 for a desirable answer, and 0 for an undesirable one."""
    if (text := str(_required(values, "label")).strip().lower()) not in _LABELS:
        raise UserError(f"label must be true, false, 1 or 0, not {values['label']!r:.60}")
    return _LABELS[text]


def _required(values: Values, name: str) -> Any:
    if name not in values:
        raise UserError(f"it has no {name}; its columns are {list(values)}. Name one with data.columns.{name}=...")
    return values[name]


def _joined(opening: str | Chat, reply: str | Chat) -> Said:
    if isinstance(opening, str) and isinstance(reply, str):
        return Said([opening, reply])
    before = [{"role": "user", "content": opening}] if isinstance(opening, str) else opening
    return Said(before + ([{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply), len(before))


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their common start."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _spoken(chat: Chat) -> Any:
    return [(message["role"], message["content"]) for message in chat]


def _conversation(values: Values) -> Any:
    if values.get("messages") is not None or values.get("conversations") is None:
        return _content(values, "messages")
    chat = _content(values, "conversations")
    return chat if chat[0]["role"] == "system" else _system(values) + chat


def _system(values: Values) -> Chat:
    return [{"role": "system", "content": _string(values, "system")}] if values.get("system") else []


def _string(values: Values, column: str) -> str:
    if not isinstance(value := values.get(column), str | None):
        raise UserError(f"{column} must be a string, not {value!r:.60}")
    return value or ""


def _content(values: Values, column: str) -> Any:
    """A column's value, checked to be a string, chat messages, or for `messages` a list of strings."""
    value, whole = values.get(column), column in ("messages", "conversations")
    if value is None or (isinstance(value, str) and not whole):
        return value
    turns = [value] if isinstance(value, dict) else list(value) if isinstance(value, list | tuple) else []
    if turns and column == "messages" and all(isinstance(turn, str) for turn in turns):
        return turns
    chat = [_message(turn) for turn in turns if isinstance(turn, dict)]
    if chat and len(chat) == len(turns) and {type(m.get(key)) for m in chat for key in ("role", "content")} == {str}:
        return chat
    kind = "a list of messages with a role and content" if whole else "a string or chat messages"
    raise UserError(f"{column} must be {kind}, not {value!r:.60}")


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT's form in ours."""
    if "role" in turn or "from" not in turn:
        return turn
    if str(turn["from"]) not in _SPEAKERS:
        raise UserError(f"a message is from {turn['from']!r:.40}, but must be from one of: {', '.join(_SPEAKERS)}")
    return {"role": _SPEAKERS[turn["from"]], "content": turn.get("value")}
