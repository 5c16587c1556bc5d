"""Gives each step its groups of episodes, and each evaluation its own, and has them scored.

Plain, dynamically sampled and stale rollouts are one mechanism: groups begin in the order of the data, and a step takes
the oldest that have finished.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nemo_rl import console
from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.rows import Row
from nemo_rl.data.store import TrainingData
from nemo_rl.rollout.agent.turns import Agent
from nemo_rl.rollout.backlog import Backlog, choose
from nemo_rl.rollout.loop import RolloutLoop
from nemo_rl.rollout.rewards.arguments import TrainingProgress
from nemo_rl.rollout.rewards.manager import RewardManager, Scored, means
from nemo_rl.rollout.rollouts import Rollouts
from nemo_rl.rollout.settings import DecodingSettings
from nemo_rl.rollout.trajectory import RolloutGroup, Trajectory, Visit
from nemo_rl.types.context import EVALUATION_STREAM, ROLLOUT_STREAM, RunContext
from nemo_rl.types.policy import Policy
from nemo_rl.types.sampler import CacheDemand, Sampling, Steer, random_seeds

_ROUNDS_IN_AN_EPISODE = 8  # of mean length. Between rounds the ranks wait for each other, and new groups begin.
_OVERSAMPLING = 1.25


class StepPlan(NamedTuple):
    """How an algorithm wants its steps sampled."""

    settings: DecodingSettings
    group_size: int = 1
    max_staleness: int = 0
    # Whether a group with such rewards counts towards the step's size, and the attempts to get enough that do.
    counts: Callable[[Sequence[float | None]], bool] = lambda _: True
    attempts: int = 1


class RolloutSource:
    def __init__(
        self,
        run: RunContext,
        data: TrainingData,
        policy: Policy,
        encoder: ChatEncoder,
        rewards: RewardManager,
        agent: Agent | None = None,
    ) -> None:
        self._run, self._data, self._policy, self._encoder = run, data, policy, encoder
        self._rewards, self._agent = rewards, agent
        self.backlog = Backlog()
        self.decode_steps = 0  # that the last step took
        self._batch: tuple[int, Sequence[Row]] = 0, ()  # the last that was read

    def for_evaluation(
        self, rows: Sequence[Row], settings: DecodingSettings, steer: Steer | None, *turn: int
    ) -> Rollouts:
        """Every evaluation draws the same noise. Each `turn` has its own."""
        return self._once(rows, settings, (EVALUATION_STREAM, *turn), steer)

    def unscored(self, step: int, rows: Sequence[Row], settings: DecodingSettings) -> Rollouts:
        """An episode for each of a step's own rows."""
        self.decode_steps = 0
        return self._once(rows, settings, (ROLLOUT_STREAM, step), None)

    def _once(
        self, rows: Sequence[Row], settings: DecodingSettings, key: Sequence[int], steer: Steer | None
    ) -> Rollouts:
        seeds = random_seeds((self._run.seed, *key), len(rows))
        groups = [RolloutGroup.of(row, [seed]) for row, seed in zip(rows, seeds, strict=True)]
        if groups:
            with self._decoding(settings, steer, groups, len(groups)) as loop:
                loop.run()
        return Rollouts(groups, self._encoder, settings)

    def for_step(self, step: int, rows: Sequence[Row], plan: StepPlan) -> tuple[Rollouts, Scored]:
        """As many groups that count as the step has `rows`, among any that do not."""
        self._batch, self.decode_steps = (step, rows), 0
        cursor = self.backlog.cursor or Visit(step, 0)
        self.backlog = replace(self.backlog, cursor=cursor, groups=[group.copy() for group in self.backlog.groups])
        taken, scored, missing = list[RolloutGroup](), Scored([], {}), len(rows)
        for _ in range(plan.attempts):
            count = missing
            if taken and not plan.max_staleness:  # each attempt has its own slow tail, so it should be the last
                count = min(len(rows), math.ceil(_OVERSAMPLING * missing * len(taken) / max(1, len(rows) - missing)))
            groups = self._take(step, count, plan)
            found, size = self.score(Rollouts(groups, self._encoder, plan.settings), step - 1), plan.group_size
            for number, group in enumerate(groups):
                if not missing:  # the next step begins these rows again, with its own weights
                    self.backlog, found = replace(self.backlog, cursor=group.visit), found.first(number * size)
                    break
                taken.append(group)
                missing -= plan.counts(found.rewards[number * size : (number + 1) * size])
            scored = scored.followed_by(found)
            if not missing:
                break
        rollouts = Rollouts(taken, self._encoder, plan.settings)
        self.backlog = replace(
            self.backlog, mean_length=float(np.mean([len(x.logprobs) for x in rollouts.trajectories]))
        )
        if self.backlog.cursor == (step + 1, 0) and not plan.max_staleness:
            self.backlog = Backlog()
        return rollouts, scored

    def _take(self, step: int, count: int, plan: StepPlan) -> list[RolloutGroup]:
        """Decode until so many groups can leave the backlog."""
        if not plan.max_staleness:
            groups = self._begin(step, count, plan.group_size)
            with self._decoding(plan.settings, None, groups, count * plan.group_size, is_trained=True) as loop:
                loop.run()
            return groups
        later = [self._data.batch_size(step + ahead) for ahead in range(1, plan.max_staleness + 1)]
        most = count + sum(later[: self._run.steps - step])  # the run's end leaves no group untrained
        groups, episodes = list(self.backlog.groups), self._data.batch_size(1) * plan.group_size
        unfinished = {group for group in groups if not all(trajectory.finish for trajectory in group.trajectories)}
        if not (chosen := choose(groups, unfinished, count, step, later)):
            length = self.backlog.mean_length or plan.settings.max_new_tokens / 4
            with self._decoding(plan.settings, None, groups, episodes, is_trained=True, open_ended=True) as loop:
                while not chosen:
                    room = (episodes - loop.running) // plan.group_size
                    new = self._begin(step, min(most - len(groups), room), plan.group_size)
                    groups += new
                    loop.add(new)
                    loop.run(math.ceil(length / _ROUNDS_IN_AN_EPISODE))
                    chosen = choose(groups, loop.unfinished(), count, step, later)
        taken = set(chosen)
        self.backlog = replace(self.backlog, groups=[group for group in groups if group not in taken])
        return chosen

    def _begin(self, step: int, count: int, size: int) -> list[RolloutGroup]:
        """The next rows. A seed is a function of the visit and of the member, whatever the layout or the staleness."""
        groups: list[RolloutGroup] = []
        while len(groups) < count:
            assert self.backlog.cursor
            batch, first = self.backlog.cursor
            rows = self._rows(batch)
            end = min(len(rows), first + count - len(groups))
            seeds = random_seeds((self._run.seed, ROLLOUT_STREAM, batch), end * size)
            groups += [
                RolloutGroup.of(rows[n], seeds[n * size : (n + 1) * size], visit=Visit(batch, n), began=step)
                for n in range(first, end)
            ]
            self.backlog = replace(self.backlog, cursor=Visit(batch, end) if end < len(rows) else Visit(batch + 1, 0))
        return groups

    def _rows(self, batch: int) -> Sequence[Row]:
        if self._batch[0] != batch:
            self._batch = batch, self._data.batch(batch)
        return self._batch[1]

    @contextmanager
    def _decoding(
        self,
        settings: DecodingSettings,
        steer: Steer | None,
        groups: Sequence[RolloutGroup],
        episodes: int,
        is_trained: bool = False,
        open_ended: bool = False,
    ) -> Iterator[RolloutLoop]:
        """A loop that has these groups, and runs so many episodes at a time. With `open_ended`, more will be added."""
        encoder, agent, replicas = self._encoder, self._agent, self._policy.replicas
        prompts, chat = [len(np.asarray(group.row.prompt_ids)) for group in groups], any(g.row.chat for g in groups)
        if open_ended and (statistics := self._data.statistics).lengths:
            prompts, chat = [statistics.lengths.longest], statistics.any_chat
        sampling = Sampling(
            settings.max_new_tokens,
            settings.temperature,
            settings.top_k,
            settings.top_p,
            eos=(encoder.chat_stop_ids if chat else encoder.eos_ids) | set(settings.eos_ids),
            stop=encoder.stopper(settings.stop),
            max_cache_tokens=settings.max_cache_tokens,
            steer=steer,
            is_trained=is_trained,
        )
        longest, size = max(prompts) + settings.max_new_tokens, len(groups[0].trajectories) if groups else episodes
        rows = min(episodes, -(-episodes // len(replicas.members)) + size)
        demand = CacheDemand(rows, longest, agent.context if agent and agent.has_environment else longest)
        with self._policy.decoding(sampling, demand) as sampler, agent.working() if agent else nullcontext():
            loop = RolloutLoop(sampler, self._run.ranks, replicas, settings.max_new_tokens, agent)
            loop.add(groups)
            yield loop
            self.decode_steps += loop.share()

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take the backlog of a checkpoint."""
        self.backlog = Backlog.of(arrays, lambda visit: self._rows(visit.batch)[visit.index])
        agent, ranks, groups = self._agent, self._run.ranks, self.backlog.groups
        if not (agent and agent.has_environment):
            return
        owned, restarted = [groups[rank :: ranks.size] for rank in range(ranks.size)], 0
        for rank, agreements in enumerate(ranks.map(agent.restore, owned)):
            for group, agreed in zip(owned[rank], agreements, strict=True):
                group.owner = rank
                for member in np.flatnonzero(np.logical_not(agreed)):
                    group.trajectories[member] = Trajectory(
                        np.asarray(group.row.prompt_ids), group.trajectories[member].seed
                    )
                    restarted += 1
        if restarted:
            console.say(f"warning: {restarted} episodes begin again, as their new environments answered differently.")

    def score(self, rollouts: Rollouts, steps_done: int) -> Scored:
        with self._run.timer("reward"):
            tokenizer, progress = self._encoder.tokenizer, self._progress(steps_done)
            return self._rewards.score(self._run.ranks, rollouts.samples, tokenizer, rollouts.group_size, progress)

    def measure(self, rollouts: Rollouts, steps_done: int) -> dict[str, float]:
        """The means of `reward.metric_fn`."""
        progress = self._progress(steps_done)
        return means(self._rewards.measure(self._run.ranks, rollouts.samples, self._encoder.tokenizer, progress))

    def _progress(self, steps_done: int) -> TrainingProgress:
        return TrainingProgress(steps_done, self._run.steps, steps_done / max(1, self._run.steps_per_epoch))
