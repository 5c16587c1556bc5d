"""An episode while it is being sampled, and the group that it belongs to."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from nemo_rl.data.messages import Message
from nemo_rl.data.rows import Row
from nemo_rl.types.episode import Episode
from nemo_rl.types.sampler import NO_TOKENS, Completion, Finish


class Transcript(NamedTuple):
    """What has happened in an episode of several turns. It is all JSON values."""

    observation: str | None  # that the environment added to the prompt
    messages: list[Message]  # after the prompt
    inserted: list[list[int]]  # the start and end, among the tokens after the prompt, of each part that was not sampled
    history: list[list[Any]]  # each call of the environment: the method, its arguments and its result
    calls: int = 0
    failures: int = 0
    shortened: int = 0  # results that were cut to the limit
    first_failure: str | None = None


@dataclass(frozen=True, eq=False)
class Trajectory:
    prompt: np.ndarray
    seed: int
    tokens: np.ndarray = field(default_factory=lambda: NO_TOKENS)  # all that follow the prompt
    logprobs: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))  # of those that were sampled
    finish: Finish | None = None
    transcript: Transcript | None = None  # with tools or an environment, once the episode has begun

    @property
    def turn_start(self) -> int:
        """Of its latest turn, among its tokens."""
        return self.transcript.inserted[-1][1] if self.transcript and self.transcript.inserted else 0

    @property
    def turns(self) -> int:
        return 1 + len(self.transcript.inserted) if self.transcript else 1

    def extended(self, completion: Completion, finish: Finish | None) -> Self:
        tokens, logprobs = join(self.tokens, completion.tokens), join(self.logprobs, completion.logprobs)
        return replace(self, tokens=tokens, logprobs=logprobs, finish=finish)

    def episode(self, **about: Any) -> Episode:
        """It has the ids that were sampled, never decoded and encoded again. Only those are trained."""
        truncated = self.finish == "length"
        episode = Episode.of(self.prompt, self.tokens, sampler_logprobs=self.logprobs, truncated=truncated, **about)
        for start, end in self.transcript.inserted if self.transcript else ():
            episode.loss_mask[len(self.prompt) + start : len(self.prompt) + end] = False
        return episode


def join(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """With no copy if there is nothing earlier, as for most episodes."""
    return np.concatenate([earlier, later]) if len(earlier) else later


class Visit(NamedTuple):
    """One use of a row: its place in the order of the data."""

    batch: int  # counted from 1, like the step that gets it in an on-policy run
    index: int  # type: ignore[assignment]


@dataclass(eq=False)
class RolloutGroup:
    """The episodes of one visit of a row."""

    row: Row
    trajectories: list[Trajectory]
    visit: Visit = field(default=Visit(0, 0))
    began: int = 0  # the step in which its first token was sampled
    owner: int | None = None  # the rank that runs its tools and has its environments
    environments: dict[int, Any] = field(default_factory=dict)  # on that rank, by member

    @classmethod
    def of(cls, row: Row, seeds: list[int], **about: Any) -> Self:
        return cls(row, [Trajectory(np.asarray(row.prompt_ids), seed) for seed in seeds], **about)

    def copy(self) -> Self:
        return replace(self, trajectories=list(self.trajectories))
