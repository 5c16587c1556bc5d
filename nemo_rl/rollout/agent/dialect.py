"""How one model talks to tools: reading its turn, and the ids that its chat template puts before the next one."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.formats import Conversation
from nemo_rl.data.messages import Chat, Message
from nemo_rl.data.template import BREAK
from nemo_rl.errors import UserError
from nemo_rl.rollout.agent.call_formats import FORMATS, CallFormat, Schemas, ToolCall, checked, unreadable

_QUESTION, _MARK = "TheQuestion", "EndOfTheTurn"
_PROMPT_END_TOKENS = 32  # enough for any generation prompt


class Dialect:
    def __init__(self, encoder: ChatEncoder, schemas: Schemas) -> None:
        self._encoder, self._template, self._schemas = encoder, encoder.template, schemas

    def check(self) -> None:
        """Refuse a chat template under which no call could be made or answered."""
        about = Conversation([], (), tools=list(self._schemas) or None)
        try:
            if self._schemas:
                _ = self._encoder.tokenizer.response_template or self._format
                reply = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": "TheResult"}
                if "TheResult" not in self._encoder.decode(self.bridge(about, [reply], self._encoder.eos)):
                    raise UserError("it leaves out a tool's result")
            else:
                self.bridge(about, [{"role": "user", "content": "More"}], self._encoder.eos)
        except UserError as error:
            raise UserError(
                f"the model's chat template cannot serve rollout.tools or rollout.environment: {error}. "
                "Give one that can with model.chat_template=FILE.jinja."
            ) from None

    @cached_property
    def _format(self) -> CallFormat:
        """The one that reads back a call which the template has written."""
        text = self._render(
            [_called(["look_up"], ["call00001"])], Conversation([], (), tools=list(self._schemas)), False
        )
        text = text.rpartition(_QUESTION)[2]
        for form in FORMATS.values():
            # The assistant's header comes first, and it ends with a token or a line.
            for start in (0, *(found.end() for found in re.finditer(r"[>\]\n]", text))):
                calls = form.split(self._template.stops.split(text[start:])[0], ())[1]
                if [call[:2] for call in calls] == [("look_up", {"key": _MARK})]:
                    return form
        raise UserError(f"it writes no tool call in a known format. Those are of: {'; '.join(FORMATS)}")

    def read(self, before: np.ndarray, text: str, ending: str) -> tuple[Message, list[ToolCall]]:
        """The message that a turn's text stands for. `before` has the ids before it, and `ending` its last token."""
        opening = self._encoder.decode(before[-_PROMPT_END_TOKENS:].tolist())
        if self._schemas and self._encoder.tokenizer.response_template:
            return self._read_by_tokenizer(opening, text, ending)
        thoughts, closed, answer = text.rpartition("</think>")
        thinking = not closed and (opening.rstrip().endswith("<think>") or text.lstrip().startswith("<think>"))
        content, calls = (answer, []) if thinking or not self._schemas else self._format.split(answer, self._schemas)
        message = {"role": "assistant", "content": content.lstrip() if closed else content}
        reasoning = thoughts.replace("<think>", "", 1).strip()
        return message | ({"reasoning_content": reasoning} if reasoning else {}), calls

    def _read_by_tokenizer(self, opening: str, text: str, ending: str) -> tuple[Message, list[ToolCall]]:
        try:
            parsed = self._encoder.tokenizer.parse_response(text + ending, prefix=opening, tools=list(self._schemas))
            functions = [call["function"] for call in parsed.pop("tool_calls", None) or ()]
            calls = [checked(function["name"], function.get("arguments") or {}) for function in functions]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            return {"role": "assistant", "content": text}, [unreadable(error)]
        return {"role": "assistant", **parsed, "content": parsed.get("content") or ""}, calls

    def bridge(self, about: Conversation, replies: Chat, last_token: int) -> list[int]:
        """The ids from the end of the model's turn to the start of its next, with the replies among them.

        They come from rendering the replies after a stand-in for the turn, so that no sampled id is encoded again.
        """
        if replies[0]["role"] == "tool":
            turn = _called([reply["name"] for reply in replies], [reply["tool_call_id"] for reply in replies])
        else:  # Mistral's templates would list the tools again
            turn, about = {"role": "assistant", "content": _MARK}, about._replace(tools=None)
        after = self._render([turn, *replies], about, True).partition(_MARK)[2]
        if not (end := self._template.stops.search(after)):
            raise UserError("it does not end the assistant's turn with a token")
        # A turn that a stop string ended is closed as the template would close it.
        closing = [] if last_token in self._encoder.chat_stop_ids else self._encoder.encode(end[0])
        return closing + self._encoder.after(end[0], after[end.end() :])

    def opened(self, conversation: Conversation, observation: str) -> np.ndarray:
        """The prompt's ids, with an environment's observation at the end of its last message."""
        prepared = self._template.prepared(
            conversation._replace(turns=with_observation(conversation.turns, observation))
        )
        return np.array(self._encoder.encode(self._template.render(prepared.turns, prepared, True)), np.int32)

    def _render(self, messages: Chat, about: Conversation, generation_prompt: bool) -> str:
        prepared = self._template.prepared(about._replace(turns=[{"role": "user", "content": _QUESTION}, *messages]))
        return self._template.render(prepared.turns, prepared, generation_prompt)


def with_observation(prompt: Any, observation: str) -> Any:
    if isinstance(prompt, str):
        return prompt + observation
    return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + observation}]


def encodable(text: str) -> str:
    """Without halves of characters, and without the mark that the encoder reserves."""
    return text.replace(BREAK, "").encode(errors="replace").decode()


def _called(names: Sequence[str], ids: Sequence[str]) -> Message:
    """A turn that makes those calls, with the mark in the last."""
    calls: list[Any] = [
        {"type": "function", "id": call_id, "function": {"name": name, "arguments": {"key": "value"}}}
        for name, call_id in zip(names, ids, strict=True)
    ]
    calls[-1]["function"]["arguments"]["key"] = _MARK
    return {"role": "assistant", "content": "", "tool_calls": calls}
