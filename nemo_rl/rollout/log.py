"""The sample of a step's groups that goes into `rollouts/step_N.jsonl`."""

from typing import Any

from nemo_rl.rollout.rewards.manager import Scored
from nemo_rl.rollout.rollouts import Rollouts
from nemo_rl.types.batch import Batch

MAX_MEMBERS, MAX_MESSAGES, MAX_CHARACTERS = 16, 64, 8000  # of a group, of an episode, and of one text


class RolloutLog:
    """The first groups of a step. Nothing is decoded until its lines are asked for."""

    def __init__(self, step: int, rollouts: Rollouts, scored: Scored, groups: int) -> None:
        self._step, self._rollouts, self._scored = step, rollouts, scored
        members = range(min(MAX_MEMBERS, rollouts.group_size))
        # None for an episode that is not trained, or whose algorithm has no advantages.
        self._advantages: dict[tuple[int, int], float | None] = {
            (row, member): None for row in range(min(groups, len(rollouts.groups))) for member in members
        }

    def note_advantages(self, batch: Batch) -> None:
        """Keeps the mean over each episode's tokens."""
        rows = [n for n, episode in enumerate(batch.episodes) if (episode.row, episode.member) in self._advantages]
        if rows and "advantages" in batch:
            part = batch.take(rows)
            values = part["advantages"]
            means = part.row_average(values) if values.dim() == 2 else values
            self._advantages |= {(x.row, x.member): mean for x, mean in zip(part.episodes, means.tolist(), strict=True)}

    def lines(self) -> list[dict[str, Any]]:
        rollouts, lines = self._rollouts, []
        for (row, member), advantage in self._advantages.items():
            number = row * rollouts.group_size + member
            line = {
                "group": row,
                **bounded(rollouts.described(number)),
                "reward": self._scored.rewards[number],
                "rewards": {name: scores[number] for name, scores in self._scored.scores.items()},
                "advantage": advantage,
                "tokens": len(rollouts.trajectories[number].tokens),
                "staleness": self._step - rollouts.groups[row].began,
            }
            lines.append(
                line | {name: bounded(x[number]) for name, x in self._scored.columns.items() if name not in line}
            )
        return lines


def bounded(value: Any) -> Any:
    """A JSON value with its long texts and lists cut in the middle, since an answer often comes last."""
    if isinstance(value, dict):
        return {key: bounded(item) for key, item in value.items()}
    if isinstance(value, list):
        half = MAX_MESSAGES // 2
        return [bounded(item) for item in (value if len(value) <= MAX_MESSAGES else value[:half] + value[-half:])]
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:
        half = MAX_CHARACTERS // 2
        return f"{value[:half]}\n⟨{len(value) - MAX_CHARACTERS:,} characters left out⟩\n{value[-half:]}"
    return value
