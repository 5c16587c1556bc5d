"""Each prompt's completions over the steps, cut to what a page can hold."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl.page.run import RunResults, read_rows
from nemo_rl.settings import listed

MAX_PROMPTS, MAX_STEPS, MAX_MESSAGES, MAX_CHARACTERS = 24, 8, 8, 2000


@dataclass
class Prompt:
    given: Any
    completions: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # by the run's index, in step order

    @property
    def messages(self) -> list[tuple[str, str]]:
        return as_messages(self.given)


def gather_completions(runs: Sequence[RunResults]) -> tuple[list[Prompt], list[str]]:
    """The prompts to show, those that most runs share first, and notes on what is left out."""
    prompts: dict[tuple[str, int], Prompt] = {}
    notes = []
    for index, run in enumerate(runs):
        steps, written = spaced_steps(run.path / "completions", MAX_STEPS)
        if written > MAX_STEPS:
            notes.append(f"{run.name}: {MAX_STEPS} of {written:,} evaluations, evenly spaced.")
        for step in steps:
            seen: Counter[str] = Counter()  # rows with the same prompt stay apart
            for row in filter(None, read_rows(run.path / "completions" / f"step_{step}.jsonl")):
                key = json.dumps(row.get("prompt"), sort_keys=True)
                seen[key] += 1
                prompt = prompts.setdefault((key, seen[key]), Prompt(row.get("prompt", "")))
                prompt.completions.setdefault(index, []).append({"step": step} | as_episode(row))
    if len(prompts) > MAX_PROMPTS:
        notes.append(f"{MAX_PROMPTS} of {len(prompts):,} prompts.")
    return sorted(prompts.values(), key=lambda prompt: -len(prompt.completions))[:MAX_PROMPTS], notes


def spaced_steps(table: Path, most: int) -> tuple[list[int], int]:
    """Evenly spaced steps among those that a table's folder has, and how many it has."""
    names = (re.fullmatch(r"step_(\d+)\.jsonl", path.name) for path in table.glob("*"))
    steps = sorted(int(name[1]) for name in names if name)
    if len(steps) <= most:
        return steps, len(steps)
    return [steps[round(place * (len(steps) - 1) / (most - 1))] for place in range(most)], len(steps)


def as_episode(row: dict[str, Any]) -> dict[str, Any]:
    turns = as_messages(row.get("messages") or row.get("output", ""))
    return {"turns": turns} | {name: row.get(name) for name in ("reward", "finish")}


def as_messages(given: Any) -> list[tuple[str, str]]:
    """Roles and texts. What is no chat is one message without a role."""
    if not (isinstance(given, list) and given and all(isinstance(turn, dict) for turn in given)):
        return [("", _shorten(given))]
    turns = [(_shorten(turn.get("role", "")), _shorten(_text(turn))) for turn in given]
    if len(turns) > MAX_MESSAGES:
        turns[1 : 1 - MAX_MESSAGES] = [("", f"⟨{len(turns) - MAX_MESSAGES} messages left out⟩")]
    return turns


def _text(message: dict[str, Any]) -> Any:
    """With its reasoning before it, and its tool calls after it."""
    calls, reasoning = message.get("tool_calls"), message.get("reasoning_content")
    if not (calls or reasoning):
        return message.get("content", "")
    functions = [call.get("function") if isinstance(call, dict) else call for call in listed(calls)]
    lines = [f"<think>{reasoning}</think>" if reasoning else "", str(message.get("content") or "")]
    return "\n".join(filter(None, [*lines, *(f"→ {json.dumps(x, ensure_ascii=False)}" for x in functions)]))


def _shorten(value: Any) -> str:
    """Keeps both ends, since an answer often comes last."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n⟨{len(text) - MAX_CHARACTERS:,} characters left out⟩\n{text[-half:]}"
