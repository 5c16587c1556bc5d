"""One look at the policy on the evaluation rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.data.rows import Row
from nemo_rl.rollout.rewards.manager import Scored
from nemo_rl.rollout.rollouts import Rollouts
from nemo_rl.run.open_run import OpenRun
from nemo_rl.types.batch import Batch


class Evaluation:
    """Completions are drawn and scored once, for all who ask. `held_out` is the experience of the rows' own answers."""

    def __init__(self, strategy: OpenRun, algorithm: Algorithm, rows: Sequence[Row], held_out: Batch | None) -> None:
        self.strategy, self.algorithm, self._held_out = strategy, algorithm, held_out
        self.prompted = [row for row in rows if row.prompt is not None]

    @cached_property
    def rollouts(self) -> Rollouts:
        algorithm = self.algorithm
        return algorithm.rollouts.for_evaluation(self.prompted, algorithm.generation.evaluation, algorithm.steer)

    @cached_property
    def _scored(self) -> Scored:
        return self.algorithm.rollouts.score(self.rollouts, self.algorithm.trainer.global_step)

    def metrics(self) -> dict[str, float]:
        algorithm, metrics = self.algorithm, dict[str, float]()
        if self._held_out:
            metrics |= algorithm.policy.evaluate(algorithm.prepare(self._held_out), algorithm.loss)
        if self.prompted:
            metrics |= self._scored.metrics() | self.rollouts.statistics()
            metrics |= algorithm.rollouts.measure(self.rollouts, algorithm.trainer.global_step)
        return {f"eval/{name}": value for name, value in metrics.items()}

    def completions(self) -> list[dict[str, Any]]:
        if not self.prompted:
            return []
        rewards, columns = self._scored.rewards, self._scored.columns
        rows = [self.rollouts.described(number) for number in range(len(rewards))]
        rows = [
            {"prompt": row["prompt"], "output": row["output"], "reward": reward} | row
            for row, reward in zip(rows, rewards, strict=True)
        ]
        return [row | {name: x[n] for name, x in columns.items() if name not in row} for n, row in enumerate(rows)]
