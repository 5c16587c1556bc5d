"""What a rollout source carries from one step to the next, and which of it a step must take."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np

from nemo_rl.data.rows import Row
from nemo_rl.rollout.trajectory import RolloutGroup, Trajectory, Transcript, Visit

ARRAYS = {"about": np.uint8, "tokens": np.int32, "logprobs": np.float32}  # of a backlog in a checkpoint


@dataclass(frozen=True)
class Backlog:
    cursor: Visit | None = None  # the next row to begin. None is the first of the next step's own.
    groups: Sequence[RolloutGroup] = ()  # that have begun and are not trained yet, oldest first
    mean_length: float | None = None  # of the episodes of the last step

    def arrays(self) -> dict[str, np.ndarray]:
        if self.cursor is None:
            return {}
        trajectories = [trajectory for group in self.groups for trajectory in group.trajectories]
        groups = [[group.visit, group.began, list(map(_described, group.trajectories))] for group in self.groups]
        parts = {
            "about": [np.frombuffer(json.dumps([self.cursor, self.mean_length, groups]).encode(), np.uint8)],
            "tokens": [ids for x in trajectories for ids in (x.prompt, x.tokens)],
            "logprobs": [x.logprobs for x in trajectories],
        }
        return {name: np.concatenate([np.empty(0, dtype), *parts[name]]) for name, dtype in ARRAYS.items()}

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray], row_of: Callable[[Visit], Row]) -> Self:
        cursor, mean_length, described = json.loads(arrays["about"].tobytes())
        tokens, logprobs, groups = arrays["tokens"], arrays["logprobs"], []
        for visit, began, members in described:
            trajectories = []
            for seed, prompt_length, length, sampled, finish, transcript in members:
                prompt, own, tokens = np.split(tokens, [prompt_length, prompt_length + length])
                drawn, logprobs = np.split(logprobs, [sampled])
                trajectories.append(
                    Trajectory(prompt, seed, own, drawn, finish, transcript and Transcript(*transcript))
                )
            groups.append(RolloutGroup(row_of(Visit(*visit)), trajectories, Visit(*visit), began))
        return cls(Visit(*cursor), groups, mean_length)


def _described(x: Trajectory) -> list[Any]:
    return [x.seed, len(x.prompt), len(x.tokens), len(x.logprobs), x.finish, x.transcript]


def choose(
    groups: Sequence[RolloutGroup],
    unfinished: Collection[RolloutGroup],
    count: int,
    step: int,
    later_sizes: Sequence[int],
) -> list[RolloutGroup] | None:
    """The oldest `count` finished groups; or None if the step must wait, so that no group becomes too stale.

    `later_sizes` has the number of groups that each of the next `max_staleness` steps trains.
    """
    chosen = [group for group in groups if group not in unfinished][:count]
    if len(chosen) < count:
        return None
    taken = set(chosen)
    steps_left = [group.began + len(later_sizes) - step for group in groups if group not in taken]
    room = [0, *accumulate(later_sizes)]
    return chosen if all(sum(left <= steps for left in steps_left) <= most for steps, most in enumerate(room)) else None
