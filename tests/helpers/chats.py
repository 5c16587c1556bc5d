"""Chats of every form, and the stock templates that TRL ships."""

from importlib.util import find_spec
from itertools import groupby, pairwise
from pathlib import Path

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Looks up the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name."}},
                "required": ["city"],
            },
        },
    }
]
CALL = {"id": "call12345", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Lima"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "name": "get_weather", "tool_call_id": "call12345", "content": "18 degrees"}
# For each chat: its row, and the texts that each of its answers must hold, in order.
CHATS = {
    "plain": ({"messages": [user("Hi?"), assistant("Hello.")]}, [["Hello."]]),
    "system": (
        {"messages": [SYSTEM, user("Hi?"), assistant("Hello."), user("Who?"), assistant("Me.")]},
        [["Hello."], ["Me."]],
    ),
    "turns": (
        {
            "messages": [
                user("One?"),
                assistant("Uno."),
                user("Two?"),
                assistant("\nDos."),
                user("3?"),
                assistant("Tres."),
            ]
        },
        [["Uno."], ["Dos."], ["Tres."]],
    ),
    "inline reasoning": (
        {
            "messages": [
                *(user("2+2?"), assistant("<think>\nAdd them.\n</think>\n\nFour.")),
                *(user("3x3?"), assistant("<think>Multiply.</think>Nine.")),
            ]
        },
        [["Add them.", "Four."], ["Multiply.", "Nine."]],
    ),
    "reasoning field": (
        {
            "messages": [
                *(user("2+2?"), assistant("Four.", reasoning_content="Add them.")),
                *(user("3x3?"), assistant("Nine.", reasoning_content="Multiply.")),
            ]
        },
        [["Add them.", "Four."], ["Multiply.", "Nine."]],
    ),
    "no thinking": (
        {"messages": [user("Hi?"), assistant("Hello.")], "chat_template_kwargs": {"enable_thinking": False}},
        [["Hello."]],
    ),
    "tools": (
        {"messages": [user("Weather?"), assistant("", tool_calls=[CALL]), RESULT, assistant("Mild.")], "tools": TOOLS},
        [["get_weather", "Lima"], ["Mild."]],
    ),
}


def template(name):
    return (FOLDER / f"{name}.jinja").read_text()


def answers(episode):
    """For each run of trained tokens: the ids before it in its sequence, and its own."""
    for start, end in pairwise([0, *episode.starts, len(episode.tokens)]):
        for trained, places in groupby(range(start, end), episode.loss_mask.__getitem__):
            first, *_, last = [*places] * 2
            if trained:
                yield episode.tokens[start:first].tolist(), episode.tokens[first : last + 1].tolist()
