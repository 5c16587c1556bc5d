"""Reading tool calls from a turn's text, in the format that the model's chat template writes them in."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

type Schemas = Sequence[dict[str, Any]]


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None  # which some models make up, and expect to see on the result
    fault: str | None = None  # why it could not be read


class CallFormat(NamedTuple):
    pattern: str  # its first group is the text of one or more calls. It also finds one that is never closed.
    read: Callable[[str, Schemas], list[ToolCall]]

    def split(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """The text outside the calls, and the calls."""
        calls = []
        for found in re.finditer(self.pattern, text, re.S):
            try:
                calls += self.read(found[1].strip(), schemas)
            except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError) as error:
                calls.append(unreadable(error))
        return re.sub(self.pattern, "", text, flags=re.S), calls


def unreadable(error: Exception) -> ToolCall:
    detail = f": {error}" if isinstance(error, json.JSONDecodeError) else ""
    return ToolCall("unknown", {}, fault=f"The tool call could not be parsed{detail}.")


def checked(name: Any, arguments: Any, call_id: Any = None) -> ToolCall:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise TypeError
    # JSON can spell half a character, which no tokenizer takes. A Python literal may be no JSON value at all.
    json.dumps([name, arguments], ensure_ascii=False).encode()
    return ToolCall(name, arguments, call_id if isinstance(call_id, str) else None)


def _json(text: str, _: Schemas) -> list[ToolCall]:
    value = json.loads(text)
    calls = value if isinstance(value, list) and value else [value]
    return [checked(call["name"], call.get("arguments", call.get("parameters", {})), call.get("id")) for call in calls]


def _name_then_json(pattern: str) -> Callable[[str, Schemas], list[ToolCall]]:
    def read(text: str, _: Schemas) -> list[ToolCall]:
        found: Any = re.fullmatch(pattern, text, re.S)
        return [checked(found["name"], found["arguments"])]

    return read


def _tags(name_pattern: str, argument_pattern: str) -> Callable[[str, Schemas], list[ToolCall]]:
    """Values stand as bare text, so the schema must say which of them are strings."""

    def read(text: str, schemas: Schemas) -> list[ToolCall]:
        found: Any = re.match(name_pattern, text)
        functions = {schema["function"]["name"]: schema["function"] for schema in schemas}
        types = functions.get(found[1], {}).get("parameters", {}).get("properties", {})
        pairs = re.findall(argument_pattern, text, re.S)
        return [checked(found[1], {key: _typed(value, types.get(key, {}).get("type")) for key, value in pairs})]

    return read


def _typed(text: str, kind: Any) -> Any:
    if kind == "string":
        return text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _python(text: str, _: Schemas) -> list[ToolCall]:
    calls: Any = [statement.value for statement in ast.parse(text).body]  # type: ignore[attr-defined]
    if not calls or any(call.args for call in calls):
        raise TypeError
    return [checked(call.func.id, {x.arg: _literal(x.value) for x in call.keywords}) for call in calls]


def _literal(node: ast.expr) -> Any:
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)  # `true` is a name


_TAGGED = r"\s*<tool_call>(.*?)(?:</tool_call>|$)"
_MISTRAL = r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|$)"
FORMATS = {
    "Hermes, Qwen2.5 and Qwen3": CallFormat(_TAGGED, _json),
    "Qwen3.5 and Qwen3-Coder": CallFormat(
        _TAGGED, _tags(r"<function=([^>\n]+)>", r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>")
    ),
    "GLM": CallFormat(
        _TAGGED, _tags(r"([\w.-]+)\s*(?:<|$)", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>")
    ),
    "Llama 3.1": CallFormat(r'^\s*(?:<\|python_tag\|>)?\s*(\{\s*"(?:name|type)"(?=.*"parameters").*)', _json),
    "Mistral": CallFormat(_MISTRAL, _json),
    "later Mistral": CallFormat(
        _MISTRAL, _name_then_json(r"(?P<name>[^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\](?P<arguments>.*)")
    ),
    "gpt-oss": CallFormat(
        r"\s*to=functions\.(.*)", _name_then_json(r"(?P<name>[\w.-]+).*?<\|message\|>(?P<arguments>.*)")
    ),
    "OLMo 3": CallFormat(r"\s*<function_calls>(.*?)(?:</function_calls>|$)", _python),
}
