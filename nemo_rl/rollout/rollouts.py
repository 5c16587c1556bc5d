"""Finished groups, as text for rewards and as episodes for training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.rollout.agent.dialect import with_observation
from nemo_rl.rollout.rewards.arguments import Sample
from nemo_rl.rollout.settings import DecodingSettings
from nemo_rl.rollout.trajectory import RolloutGroup, Trajectory
from nemo_rl.types.episode import Episode


class Rollouts:
    """Every rank has their ids. The lists have an item for each episode, group after group."""

    def __init__(self, groups: Sequence[RolloutGroup], encoder: ChatEncoder, settings: DecodingSettings) -> None:
        self.groups, self._encoder, self._settings = groups, encoder, settings
        self.group_size = len(groups[0].trajectories) if groups else 1
        self.trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        self.samples = [self._sample(group, member) for group in groups for member in range(self.group_size)]

    def _sample(self, group: RolloutGroup, member: int) -> Sample:
        row, trajectory = group.row, group.trajectories[member]
        text = partial(_decode, self._encoder, self._settings, trajectory)
        if not (transcript := trajectory.transcript):
            return Sample(row, text, trajectory.tokens)
        if transcript.observation:
            prompt = with_observation(row.prompt, transcript.observation)
            row = replace(row, prompt=prompt, prompt_ids=trajectory.prompt)
        return Sample(row, text, trajectory.tokens, transcript.messages, group.environments.get(member), group.owner)

    def episodes(self, rewards: Sequence[float | None]) -> list[list[Episode]]:
        """Those of each group."""
        size = self.group_size
        return [
            [x.episode(reward=rewards[row * size + n], row=row, member=n) for n, x in enumerate(group.trajectories)]
            for row, group in enumerate(self.groups)
        ]

    def described(self, number: int) -> dict[str, Any]:
        """An episode, as a line of a table."""
        sample = self.samples[number]
        line = {"prompt": sample.row.prompt, "output": sample.output, "finish": self.trajectories[number].finish}
        return line | ({"messages": sample.messages} if sample.messages else {})

    def statistics(self) -> dict[str, float]:
        lengths = [len(trajectory.tokens) for trajectory in self.trajectories]
        means: dict[str, Sequence[float]] = {
            "length": lengths,
            "cut_share": [trajectory.finish == "length" for trajectory in self.trajectories],
        }
        if transcripts := [x.transcript for x in self.trajectories if x.transcript]:
            means |= {
                "turns": [trajectory.turns for trajectory in self.trajectories],
                "tool_calls": [transcript.calls for transcript in transcripts],
                "tool_failures": [transcript.failures for transcript in transcripts],
                "tool_results_cut": [transcript.shortened for transcript in transcripts],
            }
        return {name: float(np.mean(values)) for name, values in means.items()} | {"length_max": max(lengths)}


def _decode(encoder: ChatEncoder, settings: DecodingSettings, trajectory: Trajectory) -> str:
    """All that follows the prompt. In an episode of several turns, a stop string ends only its turn."""
    tokens = trajectory.tokens[:-1] if trajectory.finish in ("eos", "turns") else trajectory.tokens
    stops = () if trajectory.transcript else settings.stop
    return encoder.completion_text(trajectory.prompt, tokens.tolist(), stops, settings.skip_special_tokens)
