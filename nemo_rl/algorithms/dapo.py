"""Decoupled clip and dynamic sampling policy optimization (Yu et al. 2025, arXiv:2503.14476).

It is GRPO with a higher upper clip and two more changes. A group whose rewards are all equal is replaced by one from
the next prompt. And a completion that comes within `overlong_tokens` of the length limit L loses reward:

    reward -= overlong_penalty * max(0, length - (L - overlong_tokens)) / overlong_tokens

Whether a group is replaced depends on its rewards before that penalty.
"""

from collections.abc import Sequence
from dataclasses import replace

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.algorithms.settings import DAPOSettings
from nemo_rl.rollout.source import StepPlan
from nemo_rl.types.episode import Episode


class DAPO(GRPO):
    Settings = DAPOSettings
    settings: DAPOSettings

    def step_plan(self) -> StepPlan:
        return super().step_plan()._replace(counts=_differ, attempts=self.settings.sampling_attempts)

    def select(self, group: list[Episode]) -> list[Episode]:
        if not _differ([episode.reward for episode in group]):
            return []
        return [replace(episode, reward=(episode.reward or 0) - self._penalty(episode)) for episode in group]

    def _penalty(self, episode: Episode) -> float:
        limit = self.generation.max_new_tokens
        buffer = min(limit, self.settings.overlong_tokens or max(1, limit // 5))
        length = limit if episode.truncated else len(episode.tokens) - len(episode.prompt)
        return self.settings.overlong_penalty * max(0, length - (limit - buffer)) / buffer


def _differ(rewards: Sequence[float | None]) -> bool:
    return len(set(rewards) - {None}) > 1
