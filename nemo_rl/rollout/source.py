"""Gives each step its groups of completions, and each evaluation its own, and has them scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.rows import Row
from nemo_rl.rollout.rewards.arguments import TrainingProgress
from nemo_rl.rollout.rewards.function import EXTRA
from nemo_rl.rollout.rewards.manager import RewardManager, means
from nemo_rl.rollout.rollouts import Rollouts
from nemo_rl.rollout.settings import DecodingSettings
from nemo_rl.types.context import EVALUATION_STREAM, ROLLOUT_STREAM, RunContext
from nemo_rl.types.policy import Policy
from nemo_rl.types.sampler import Steer


class Scored(NamedTuple):
    rewards: list[float | None]  # of each completion
    metrics: dict[str, float]  # of them all
    columns: dict[str, list[Any]]  # that reward functions logged for each


@dataclass(frozen=True)
class RolloutSource:
    """Nothing is in flight between two steps, so the step's number is all that a checkpoint needs of it."""

    run: RunContext
    policy: Policy
    encoder: ChatEncoder
    rewards: RewardManager

    def for_step(self, step: int, rows: Sequence[Row], settings: DecodingSettings, group_size: int = 1) -> Rollouts:
        """The step and a row's number in it identify one visit of that row, whatever the layout."""
        key = (self.run.seed, ROLLOUT_STREAM, step)
        return Rollouts.sample(self.policy, self.encoder, rows, settings, key, group_size)

    def for_evaluation(
        self, rows: Sequence[Row], settings: DecodingSettings, steer: Steer | None, *turn: int
    ) -> Rollouts:
        """Every evaluation draws the same noise. Each `turn` has its own."""
        key = (self.run.seed, EVALUATION_STREAM, *turn)
        return Rollouts.sample(self.policy, self.encoder, rows, settings, key, steer=steer)

    def score(self, rollouts: Rollouts, steps_done: int) -> Scored:
        with self.run.timer("reward"):
            rewards, parts = self.rewards.score(
                self.run.ranks,
                rollouts.samples,
                self.encoder.tokenizer,
                rollouts.group_size,
                self._progress(steps_done),
            )
        metrics = means({"reward": rewards}) | means(parts, "reward/") | rollouts.statistics()
        columns = {name.removeprefix(EXTRA): x for name, x in parts.items() if name.startswith(EXTRA)}
        return Scored(rewards, metrics | ({"unscored": rewards.count(None)} if parts else {}), columns)

    def measure(self, rollouts: Rollouts, steps_done: int) -> dict[str, float]:
        """The means of `reward.metric_fn`."""
        progress = self._progress(steps_done)
        return means(self.rewards.measure(self.run.ranks, rollouts.samples, self.encoder.tokenizer, progress))

    def _progress(self, steps_done: int) -> TrainingProgress:
        return TrainingProgress(steps_done, self.run.steps, steps_done / max(1, self.run.steps_per_epoch))
