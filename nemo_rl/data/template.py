"""A model's chat template: rendering with it, and what it does with special tokens. Everything here is text."""

import datetime
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from nemo_rl.data.formats import Conversation
from nemo_rl.data.messages import ROLES, Chat, Message, reasoning
from nemo_rl.errors import UserError

# A noncharacter, which Unicode reserves for a program's own use. The text on its two sides is tokenized apart, so a
# special token that has one inside it stays text.
BREAK = "\ufdd0"

_HEADER_CHARACTERS = 100  # more than any generation prompt has after its last control token
_QUESTION, _ANSWER, _AGAIN = "FirstQuestion", "FirstAnswer", "SecondQuestion"
_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "look_up", "arguments": {"key": "value"}}}
_TEXT_CHAT: Chat = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _AGAIN},
]
_TOOL_CHAT: Chat = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _AGAIN, "name": "look_up", "tool_call_id": "abcdefghi"},
]
# People who type these mean them as tokens.
_TYPED_TAG = re.compile(r"</?(think|thinking|tool_call|tool_response|tools)>|\[/?THINK\]")


class ChatTemplate:
    """What it knows of the template, it finds by rendering short chats. It also serves a model that has none."""

    def __init__(self, tokenizer: Any, eos_ids: frozenset[int], date: datetime.date, owner: str) -> None:
        self._tokenizer, self._owner = tokenizer, owner
        self._added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        self._eos = {text for text, number in self._added.items() if number in eos_ids}
        self._variables = tokenizer.special_tokens_map | {"documents": None, "strftime_now": date.strftime}
        templates = tokenizer.chat_template or ""
        self._words = set(re.findall(r"\w+", templates if isinstance(templates, str) else " ".join(templates.values())))
        self._compiled: dict[bool, Any] = {}
        self._exists = bool(templates)

    def __bool__(self) -> bool:
        return self._exists

    def mentions(self, name: str) -> bool:
        """Whether the template could be reading a variable or a field of that name."""
        return name in self._words

    def render(self, chat: Chat, about: Conversation, generation_prompt: bool) -> str:
        """`chat` with the tools and variables of `about`. It has been through `prepared`."""
        if not self:
            raise UserError(
                f"it has chat messages, but {self._owner} has no chat template. "
                "Give it one with model.chat_template=FILE.jinja, or use plain strings."
            )
        variables = {"messages": chat, "tools": about.tools, "add_generation_prompt": generation_prompt}
        try:
            template, shared = self._template(about.tools)
            # `Template.render` spends a third of its time in merging the globals again.
            context = template.new_context({**shared, **about.variables, **variables}, shared=True)
            return "".join(template.root_render_func(context))
        except Exception as error:
            raise UserError(f"the chat template refused it: {error}") from error

    def _template(self, tools: Any) -> tuple[Any, dict[str, Any]]:
        """`apply_chat_template` would print today's date, and takes longer to check its arguments than to render."""
        if bool(tools) not in self._compiled:
            from transformers.utils.chat_template_utils import _compile_jinja_template

            template = _compile_jinja_template(self._tokenizer.get_chat_template(tools=tools))
            self._compiled[bool(tools)] = template, {**template.globals, **self._variables}
        return self._compiled[bool(tools)]

    def prepared(self, conversation: Conversation) -> Conversation:
        """With typed special tokens made text, and with reasoning and calls in the form that this template reads."""
        chat = []
        for message in conversation.turns:
            if message["role"] not in ROLES and self and not self.mentions(message["role"]):
                raise UserError(f"a message has the role {message['role']!r:.40}. Use one of: {', '.join(ROLES)}")
            plain = len(message) == 2 and not self._control.search(message["content"])
            chat.append(message if plain else self.escaped(self._adapted(message)))
        return conversation._replace(turns=chat, tools=conversation.tools and self.escaped(conversation.tools))

    def _adapted(self, message: Message) -> Message:
        if text := reasoning(message):
            message = {"thinking": text, **message, "reasoning_content": text}
        return _with_calls_as(message, *self._call_form) if "tool_calls" in message else message

    def escaped(self, value: Any) -> Any:
        """Any JSON value, with a `BREAK` inside each control token that its strings spell."""
        if isinstance(value, str):
            return self._control.sub(_broken, value) if self._control.search(value) else value
        if isinstance(value, Mapping):
            return {key: self.escaped(item) for key, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list | tuple) else value

    def _trial(self, chat: Chat, generation_prompt: bool = False) -> str:
        """Empty if the template refuses it."""
        try:
            return self.render(chat, Conversation(chat, ()), generation_prompt)
        except UserError:
            return ""

    @cached_property
    def _call_form(self) -> tuple[str | None, bool]:
        """The content of a call that has none, and whether its arguments must be JSON text. DeepSeek's need both."""
        for form in (("", False), (None, False), ("", True), (None, True)):
            text = self._trial([_TOOL_CHAT[0], _with_calls_as(_TOOL_CHAT[1], *form)])
            if "look_up" in text and "value" in text and "{'key': 'value'}" not in text:
                return form
        return "", False

    @cached_property
    def _tool_chat(self) -> Chat:
        return [self._adapted(message) for message in _TOOL_CHAT]

    @cached_property
    def _tokens(self) -> re.Pattern[str]:
        return _any_of(self._added)

    @cached_property
    def _control(self) -> re.Pattern[str]:
        """The tokens that open, part and end turns, and those that begin and end a text."""
        trials = (_TEXT_CHAT, [{"role": "system", "content": "Rules"}, *_TEXT_CHAT], self._tool_chat)
        used = {token for chat in trials for token in self._tokens.findall(self._trial(chat, True))}
        used |= self._eos | ({self._tokenizer.bos_token, self.end_of_turn} & self._added.keys())
        return _any_of({token for token in used if len(token.strip()) > 1 and not _TYPED_TAG.fullmatch(token)})

    def from_last_marker(self, context: str) -> str:
        """Its end, from the last control token on; or all of it, if none is near the end."""
        markers = self._control.findall(context, len(context) - _HEADER_CHARACTERS)
        return context[context.rindex(markers[-1]) :] if markers else context

    @cached_property
    def before_question(self) -> str | None:
        """The last special token before a user's text."""
        tokens = self._tokens.findall(self._trial(_TEXT_CHAT[:1], True).partition(_QUESTION)[0])
        return next((token for token in reversed(tokens) if self._control.fullmatch(token)), None)

    @cached_property
    def end_of_turn(self) -> str | None:
        """The token that follows an answer. Some templates have none, and an answer ends where the next turn opens."""
        closing = self._tokens.findall(self._trial(_TEXT_CHAT[:2]).partition(_ANSWER)[2])
        closing = [token for token in closing if token.strip()]
        ends = [token for token in closing if token in self._eos] or closing[-1:]
        return ends[0] if ends else self._opening_stop(_TEXT_CHAT, _ANSWER)

    @cached_property
    def end_of_call(self) -> str | None:
        """For a call that the template does not end."""
        return self._opening_stop(self._tool_chat, "look_up") or self.end_of_turn

    def _opening_stop(self, chat: Chat, answer: str) -> str | None:
        between = self._trial(chat, True).partition(answer)[2].partition(_AGAIN)[0]
        return next((token for token in self._tokens.findall(between) if token in self._eos), None)

    @cached_property
    def stops(self) -> re.Pattern[str]:
        """The tokens at which sampling an answer stops."""
        return _any_of(self._eos | ({self.end_of_turn} if self.end_of_turn else set()))

    @cached_property
    def end_of_turn_id(self) -> int | None:
        return self._added[self.end_of_turn] if self.end_of_turn else None

    @cached_property
    def is_instruct(self) -> bool:
        """Whether the model was taught to end a turn. Base models often have a template too."""
        return self.end_of_turn in self._eos

    @cached_property
    def _rendered(self) -> re.Pattern[str]:
        bos = self._tokenizer.bos_token or ""
        opening = self._tokens.match(self._trial(_TEXT_CHAT[:1], True).removeprefix(bos).lstrip())
        header = self._trial(_TEXT_CHAT[:1], True).partition(_QUESTION)[2].partition("<think>")[0].strip()
        signs = [re.escape(header)] if self._tokens.search(header) or re.search(r"[<\[].*[>\]]", header) else []
        signs += [rf"^\s*(?:{re.escape(bos)})?\s*{re.escape(opening[0])}"] if opening else []
        return re.compile("|".join(signs) or "(?!)")

    def has_rendered(self, text: str) -> bool:
        """Whether a string has been through the template already: it opens a turn, or has an assistant's header."""
        return bool(self._rendered.search(text))


def _with_calls_as(message: Message, no_content: str | None, as_text: bool) -> Message:
    calls = message["tool_calls"]
    if as_text:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [call | {"function": call["function"] | {"arguments": x}} for call, x in zip(calls, texts, strict=True)]
    return message | {"content": message["content"] or no_content, "tool_calls": calls}


def _any_of(texts: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")


def _broken(match: re.Match[str]) -> str:
    return f"{match[0][0]}{BREAK}{match[0][1:]}"
