"""Training rollouts: a few groups from over the run, with their rewards and advantages."""

from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from nemo_rl.page.completions import as_episode, as_messages, spaced_steps
from nemo_rl.page.run import RunResults, read_rows

MAX_STEPS, MAX_GROUPS, MAX_EPISODES = 5, 2, 8


@dataclass
class ShownGroup:
    step: int
    prompt: list[tuple[str, str]]
    episodes: list[dict[str, Any]]


def gather_rollouts(run: RunResults) -> list[ShownGroup]:
    shown = []
    for step in spaced_steps(run.path / "rollouts", MAX_STEPS)[0]:
        lines = filter(None, read_rows(run.path / "rollouts" / f"step_{step}.jsonl"))
        for _, group in islice(groupby(lines, lambda line: line.get("group")), MAX_GROUPS):
            rows = list(islice(group, MAX_EPISODES))
            shown.append(ShownGroup(step, as_messages(rows[0].get("prompt", "")), list(map(_episode, rows))))
    return shown


def _episode(row: dict[str, Any]) -> dict[str, Any]:
    parts = row["rewards"] if isinstance(row.get("rewards"), dict) and len(row["rewards"]) > 1 else {}
    return as_episode(row) | {"parts": parts} | {name: row.get(name) for name in ("advantage", "staleness")}
