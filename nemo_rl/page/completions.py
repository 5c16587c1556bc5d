"""Each prompt's completions over the steps, cut to what a page can hold."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.page.run import RunResults, read_rows

MAX_PROMPTS, MAX_STEPS, MAX_MESSAGES, MAX_CHARACTERS = 24, 8, 8, 2000


@dataclass
class Prompt:
    given: Any
    completions: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # by the run's index, in step order

    @property
    def messages(self) -> list[tuple[str, str]]:
        """Roles and texts. A prompt that is no chat is one message without a role."""
        if not (isinstance(self.given, list) and self.given and all(isinstance(turn, dict) for turn in self.given)):
            return [("", _shorten(self.given))]
        turns = [(_shorten(turn.get("role", "")), _shorten(turn.get("content", ""))) for turn in self.given]
        if len(turns) > MAX_MESSAGES:
            turns[1 : 1 - MAX_MESSAGES] = [("", f"⟨{len(turns) - MAX_MESSAGES} messages left out⟩")]
        return turns


def gather_completions(runs: Sequence[RunResults]) -> tuple[list[Prompt], list[str]]:
    """The prompts to show, those that most runs share first, and notes on what is left out."""
    prompts: dict[tuple[str, int], Prompt] = {}
    notes = []
    for index, run in enumerate(runs):
        names = (re.fullmatch(r"step_(\d+)\.jsonl", path.name) for path in run.path.glob("completions/*"))
        steps = sorted(int(name[1]) for name in names if name)
        if len(steps) > MAX_STEPS:
            notes.append(f"{run.name}: {MAX_STEPS} of {len(steps):,} evaluations, evenly spaced.")
            steps = [steps[round(place * (len(steps) - 1) / (MAX_STEPS - 1))] for place in range(MAX_STEPS)]
        for step in steps:
            seen: Counter[str] = Counter()  # rows with the same prompt stay apart
            for row in filter(None, read_rows(run.path / "completions" / f"step_{step}.jsonl")):
                key = json.dumps(row.get("prompt"), sort_keys=True)
                seen[key] += 1
                prompt = prompts.setdefault((key, seen[key]), Prompt(row.get("prompt", "")))
                completion = {"step": step, "output": _shorten(row.get("output", ""))}
                prompt.completions.setdefault(index, []).append(
                    completion | {name: row.get(name) for name in ("reward", "finish")}
                )
    if len(prompts) > MAX_PROMPTS:
        notes.append(f"{MAX_PROMPTS} of {len(prompts):,} prompts.")
    return sorted(prompts.values(), key=lambda prompt: -len(prompt.completions))[:MAX_PROMPTS], notes


def _shorten(value: Any) -> str:
    """Keeps both ends, since an answer often comes last."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n⟨{len(text) - MAX_CHARACTERS:,} characters left out⟩\n{text[-half:]}"
