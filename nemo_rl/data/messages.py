"""Chat messages and tool schemas, from the forms that data sets have to the one that chat templates take."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from nemo_rl.data.text import Cell
from nemo_rl.errors import UserError

type Message = dict[str, Any]
type Chat = list[Message]

ROLES = ("system", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_OTHER_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
_LOOKS_LIKE_MESSAGES = re.compile(
    r"""\s*\[?\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value|tool_calls)["']\s*:)""", re.S
)


def structured(value: Any, name: str) -> Any:
    """A list or a mapping, also where it was saved as text: as JSON, or as pandas writes it into a table."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return json.loads(value)
    except ValueError:
        pass
    try:
        return ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UserError(f"{name} is text that cannot be read as JSON: {value!r:.60}. Save it as JSON.") from None


def text_or_chat(value: Any, column: str) -> str | Chat:
    """A prompt or a completion. A table has only text, so there a cell that spells out messages is a chat."""
    if isinstance(value, str) and not (isinstance(value, Cell) and _LOOKS_LIKE_MESSAGES.match(value)):
        return str(value)
    return chat(structured(value, column), column, "a string or chat messages")


def chat(value: Any, column: str, expected: str = "a list of messages with a role and content") -> Chat:
    turns = [value] if isinstance(value, Mapping) else value
    if not (isinstance(turns, list | tuple) and turns and all(isinstance(turn, Mapping) for turn in turns)):
        raise UserError(f"{column} must be {expected}, not {value!r:.60}")
    return [_message(turn, column) for turn in turns]


def _message(given: Mapping[str, Any], column: str) -> Message:
    if len(given) == 2 and given.get("role") in ROLES and type(given.get("content")) is str:
        return dict(given)
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message and "from" in message:  # ShareGPT
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    role, content = message.get("role"), message.get("content")
    if isinstance(role, str) and (role := role.strip().lower()) == "function_call":
        role, content, message["tool_calls"] = "assistant", None, structured(content, "a function_call")
    calls = structured(message.pop("tool_calls", None) or message.pop("function_call", None), "tool_calls")
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list | tuple) else [calls])]
    if content is None and (calls or reasoning(message)):
        content = ""
    if not isinstance(role, str) or content is None:
        raise UserError(f"{column} must be a list of messages with a role and content, but has {given!r:.60}")
    message["role"] = _OTHER_ROLES.get(role, role)
    message["content"] = _content(content, message)
    if "weight" in message and message["weight"] not in (0, 1):
        raise UserError(f"a message's weight must be 0 or 1, not {message['weight']!r:.40}")
    return message


def _content(content: Any, message: Message) -> str:
    """The text of a list of parts. A part that is reasoning goes into `message`."""
    content = structured(content, "content") if not isinstance(content, str) else content
    if isinstance(content, str):
        return content
    typed = isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)
    if not (typed and content) and message["role"] == "tool":  # a result that was saved as an object
        return json.dumps(content, ensure_ascii=False, default=str)
    if not typed:
        raise UserError(f"a message's content must be a string or a list of text parts, not {content!r:.60}")
    texts = []
    for part in content:
        text = part.get(part["type"]) if part["type"] in ("text", "thinking") else None
        if not isinstance(text, str):
            raise UserError(f"a message has a part of type {part['type']!r:.40} with no text. Only text is trained.")
        if part["type"] == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + text
        else:
            texts.append(text)
    return "".join(texts)


def _call(call: Any) -> dict[str, Any]:
    wrapped = isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)
    function = call["function"] if wrapped else call
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UserError(f"a tool call needs a name and arguments, but is {call!r:.60}")
    # OpenAI writes the arguments as JSON text, which a template would encode a second time.
    given = function.get("arguments") or function.get("parameters") or {}
    if not isinstance(arguments := structured(given, f"the arguments of {function['name']}"), Mapping):
        raise UserError(f"the arguments of {function['name']} must be an object, not {arguments!r:.60}")
    about = {name: value for name, value in call.items() if value is not None and (wrapped or name == "id")}
    return {"type": "function"} | about | {"function": {"name": function["name"], "arguments": arguments}}


def tools(value: Any) -> list[dict[str, Any]] | None:
    """Schemas in the form that an OpenAI-compatible server gives to a template."""
    schemas = structured(value, "tools")
    if not isinstance(schemas, list | tuple):
        raise UserError(f"tools must be a list of JSON schemas, not {value!r:.60}")
    schemas = [structured(schema, "a tool") for schema in schemas]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise UserError(f"tools must be a list of JSON schemas, not {value!r:.60}")
    return [{"type": "function", "function": x} if "name" in x and "function" not in x else x for x in schemas] or None


def reasoning(message: Message) -> str:
    """What a message has in a field for reasoning."""
    text = next(filter(None, map(message.get, REASONING_FIELDS)), "")
    if not isinstance(text, str):
        raise UserError(f"a message's reasoning must be a string, not {text!r:.60}")
    return text
