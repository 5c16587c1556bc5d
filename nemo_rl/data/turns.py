"""Cutting a chat into what the model is shown and what it is taught to answer, turn by turn, as text.

An answer's context is always what a server would render: the template on the turns before it, with the generation
prompt. The answer is what the template writes for the turn when it is the last, and any reasoning that it leaves out.
"""

import json
import re
from itertools import takewhile
from typing import NamedTuple

from nemo_rl.data.formats import Conversation
from nemo_rl.data.messages import Chat, Message, reasoning
from nemo_rl.data.template import ChatTemplate
from nemo_rl.errors import UserError

_OPEN, _CLOSE = "<think>", "</think>"
_MARK = "EndOfTheContext"
_PIECES = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|.", re.S)  # so that `<think>` and `</think>` have no common start

ADDED_REASONING = (
    "have reasoning that the chat template does not write after its generation prompt, so it is trained in <think> tags"
)


class Turn(NamedTuple):
    context: str
    answer: str  # up to the token that ends it


def trained_turns(template: ChatTemplate, conversation: Conversation, notes: set[str], whole: bool) -> list[Turn]:
    """`conversation` is prepared. With `whole`, the turns make up the template's text of the chat, to its end."""
    chat, numbers = conversation.turns, conversation.trained
    if not numbers:
        raise UserError("its messages need an assistant turn that is trained, with something before it")
    turns, finished = [], ""
    for number in numbers:
        context = template.render(chat[:number], conversation, True)
        finished = template.render(chat[: number + 1], conversation, False)
        written = finished[len(context) :] if finished.startswith(context) else None
        turns.append(Turn(context, _answer(template, conversation, number, context, written, notes)))
    check_context(template, conversation, numbers[-1], turns[-1].context, notes)
    if numbers[-1] + 1 < len(chat):
        notes.add("have messages after their last trained turn, which are left out")
    return _as_whole_text(turns, finished, chat[numbers[-1]], notes) if whole else turns


def check_context(template: ChatTemplate, conversation: Conversation, end: int, context: str, notes: set[str]) -> None:
    """Note what the template has left out of the first `end` messages."""
    for message in conversation.turns[:end]:
        text = (message["content"] or "").rpartition(_CLOSE)[2]
        if not _shows(context, text, *_call_names(message)) and not _shows(context, *_call_names(message), text):
            notes.add(f"have a message from the {message['role']} that the chat template leaves out, or part of one")
    names = [str((tool.get("function") or tool).get("name", "")) for tool in conversation.tools or ()]
    if names and not (template.mentions("tools") and all(_shows(context, name) for name in names)):
        notes.add("have tools that the chat template does not show")


def _answer(
    template: ChatTemplate, conversation: Conversation, number: int, context: str, written: str | None, notes: set[str]
) -> str:
    message = conversation.turns[number]
    if written is None:
        written = _after_generation_prompt(template, conversation, number)
    end = template.stops.search(written)
    closing = template.end_of_call if "tool_calls" in message else template.end_of_turn
    answer = written[: end.end()] if end else written + (closing or "")
    before, closed, text = (message["content"] or "").rpartition(_CLOSE)
    thinking = context.rstrip().endswith(_OPEN)  # the generation prompt has opened the block
    if len(message) > 2 or closed or thinking:
        answer = _with_reasoning(answer, reasoning(message), before, text, context if thinking else "", notes)
    if not _shows(answer, text):
        beside = " beside a tool call. Remove that text" if "tool_calls" in message else ". Mend the message"
        raise UserError(
            f"the chat template drops the content of message {number + 1}{beside}, or use another template."
        )
    if not _shows(answer, *_call_names(message)):
        raise UserError(
            f"the chat template cannot show the tool calls of message {number + 1}. "
            "Give one that can with model.chat_template=FILE.jinja."
        )
    return answer


def _after_generation_prompt(template: ChatTemplate, conversation: Conversation, number: int) -> str:
    """For a template that writes the earlier turns, or the answer's header, differently once there is an answer."""
    *earlier, last, answer = conversation.turns[: number + 1]
    marked: Chat = [*earlier, last | {"content": _MARK}]
    prompt, finished = (
        template.render(chat, conversation, chat is marked).rpartition(_MARK)[2] for chat in (marked, [*marked, answer])
    )
    pieces = zip(_PIECES.findall(prompt), _PIECES.findall(finished), strict=False)
    return finished[sum(len(piece) for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pieces)) :]


def _with_reasoning(answer: str, field: str, inline: str, text: str, open_context: str, notes: set[str]) -> str:
    """`inline` is the content up to its `</think>`, and `text` the rest. An `open_context` ends in `<think>`."""
    thoughts = [thought for thought in (field, inline.replace(_OPEN, "", 1)) if thought.strip()]
    if not _shows(answer, *thoughts, text):
        kept = answer.partition(_CLOSE)[2] if _CLOSE in answer else answer
        block = f"{inline}{_CLOSE}" if inline and not field else "\n".join([_OPEN, *map(str.strip, thoughts), _CLOSE])
        space = text[: len(text) - len(text.lstrip())] if inline and not field else "\n\n"
        answer = ("" if _OPEN in block else f"{_OPEN}\n") + block + space + kept.lstrip()
        if thoughts and not open_context:
            notes.add(ADDED_REASONING)
    if not open_context:
        return answer
    if answer.lstrip().startswith(_OPEN):
        answer = answer.lstrip().removeprefix(_OPEN)
        answer = answer.removeprefix("\n") if open_context.endswith("\n") else answer
    return answer if _CLOSE in answer else f"\n{_CLOSE}\n\n{answer}"


def _as_whole_text(turns: list[Turn], finished: str, last: Message, notes: set[str]) -> list[Turn]:
    """A reward model is served on the template's text of a finished chat, whatever that leaves out."""
    notes.discard(ADDED_REASONING)
    if not _shows(finished, reasoning(last), *(last["content"] or "").replace(_OPEN, "").split(_CLOSE)):
        notes.add("have reasoning that the chat template leaves out of the text that is scored")
    *earlier, (context, _) = turns
    if finished.startswith(context) and all(context.startswith("".join(turn)) for turn in earlier):
        return [*earlier, Turn(context, finished[len(context) :])]
    shared = next(n for n, (a, b) in enumerate(zip(turns[0].context + "\0", finished + "\1", strict=False)) if a != b)
    cut = max(1, finished.rfind("<", 0, shared + 1), finished.rfind("[", 0, shared + 1))  # not within a special token
    return [Turn(finished[:cut], finished[cut:])]


def _call_names(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


def _shows(rendered: str, *texts: str) -> bool:
    """Whether the texts come one after the other. A template may trim them, or write them as JSON."""
    place = 0
    for text in map(str.strip, texts):
        if (found := rendered.find(text, place)) < 0:
            text = json.dumps(text, ensure_ascii=False)[1:-1]  # noqa: PLW2901
            if (found := rendered.find(text, place)) < 0:
                return False
        place = found + len(text)
    return True
