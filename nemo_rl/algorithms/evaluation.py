"""One look at the policy on the evaluation rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from nemo_rl.algorithms.base import Algorithm, Judged
from nemo_rl.batch import Batch
from nemo_rl.data.rows import Row
from nemo_rl.experience import Rollouts
from nemo_rl.rewards.panel import means


class Evaluation:
    """Replies are drawn and scored once, for all who ask. `held_out` is the experience of the rows' own answers."""

    def __init__(self, algorithm: Algorithm, rows: Sequence[Row], held_out: Batch | None) -> None:
        self.algorithm, self._held_out = algorithm, held_out
        self.prompted = [row for row in rows if row.prompt is not None]

    @cached_property
    def rollouts(self) -> Rollouts:
        return self.algorithm.reply(self.prompted, self.algorithm.generation.evaluation)

    @cached_property
    def _scored(self) -> Judged:
        return self.algorithm.judge(self.rollouts)

    def metrics(self) -> dict[str, float]:
        algorithm, metrics = self.algorithm, dict[str, float]()
        if self._held_out:
            metrics |= algorithm.policy.evaluate(algorithm.prepare(self._held_out), algorithm.loss)
        if self.prompted:
            metrics |= self._scored.metrics
            samples, tokenizer = self.rollouts.samples, algorithm.codec.tokenizer
            metrics |= means(algorithm.panel.measure(algorithm.policy, samples, tokenizer, algorithm.progress))
        return {f"eval/{name}": value for name, value in metrics.items()}

    def completions(self) -> list[dict[str, Any]]:
        if not self.prompted:
            return []
        rewards, _, columns = self._scored
        rows = [
            {"prompt": sample.row.prompt, "output": sample.output, "reward": reward, "finish": reply.finish}
            for sample, reply, reward in zip(self.rollouts.samples, self.rollouts.replies, rewards, strict=True)
        ]
        return [row | {name: x[n] for name, x in columns.items() if name not in row} for n, row in enumerate(rows)]
