"""The one loop that samples episodes, for training, evaluation and `generate` alike."""

import json
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from typing import get_args

import numpy as np

from nemo_rl.errors import SharedError, UserError
from nemo_rl.rollout.agent.turns import Agent, ToolJob
from nemo_rl.rollout.trajectory import RolloutGroup, Trajectory, Transcript, join
from nemo_rl.types.ranks import Ranks, Replicas
from nemo_rl.types.sampler import Completion, Finish, Request, Sampler

_POLL_PASSES = 8  # between two looks for the results of tools
_POLL_SECONDS = 0.01  # when there is nothing to decode
_FINISHES = (None, *get_args(Finish))


class RolloutLoop:
    """Every rank makes the same calls. An episode is decoded by one replica, which alone has its tokens until `share`.

    What an episode has sampled after a round depends on token counts alone, and never on the clock or the layout.
    """

    def __init__(
        self, sampler: Sampler, world: Ranks, replicas: Replicas, max_new_tokens: int, agent: Agent | None = None
    ) -> None:
        self._sampler, self._world, self._replicas = sampler, world, replicas
        self._max_new_tokens, self._agent = max_new_tokens, agent
        self._episodes: list[tuple[RolloutGroup, int]] = []  # each known by its number here
        self._starts: list[Trajectory] = []  # as all ranks have them
        self._own: list[int] = []
        self._running: dict[int, int] = {}  # the replica of each unfinished one
        self._waiting: dict[int, ToolJob | None] = {}  # for tools. Only the owner has the job.
        self._error: str | None = None

    @property
    def running(self) -> int:
        return len(self._running)

    def unfinished(self) -> set[RolloutGroup]:
        return {self._episodes[number][0] for number in self._running}

    def add(self, groups: Sequence[RolloutGroup]) -> None:
        """Each goes to the replica with the fewest episodes. A group is split only if a replica would have no work."""
        members = self._replicas.members
        loads = np.bincount(list(self._running.values()), minlength=len(members))
        most = -(-(self.running + sum(len(group.trajectories) for group in groups)) // len(members))
        for group in sorted(groups, key=lambda group: -len(group.trajectories[0].prompt)):
            unfinished = [member for member, trajectory in enumerate(group.trajectories) if not trajectory.finish]
            for place, member in enumerate(unfinished):
                if group.owner is not None:
                    replica = next(number for number, ranks in enumerate(members) if group.owner in ranks)
                elif place % most == 0:
                    replica = int(loads.argmin())
                    if self._agent:
                        turn = len(self._episodes) // len(group.trajectories) // len(members)
                        group.owner = members[replica][turn % len(members[replica])]
                loads[replica] += 1
                self._own += [len(self._episodes)] * (replica == self._replicas.own)
                self._running[len(self._episodes)] = replica
                self._episodes.append((group, member))
                self._starts.append(group.trajectories[member])

    def run(self, quota: int | None = None) -> None:
        """One round: every episode samples up to `quota` more tokens, or else goes on to its end.

        Under a quota, a turn's tools have until the next round, in which the episode goes on.
        """
        for number in self._own:
            if number in self._running and number not in self._waiting:
                self._go_on(number, quota)
        sampler, due, polled = self._sampler, set(self._waiting), self._sampler.passes
        while sampler.busy or due:
            for number, completion in sampler.advance():
                self._take(number, completion)
                due |= {number} if quota is None and number in self._waiting else set()
            if due and (not sampler.busy or sampler.passes >= polled + _POLL_PASSES):
                polled = sampler.passes
                for number in self._answered(due):
                    self._go_on(number, quota)
                    due -= {number}
        sampler.finish()
        self._agree(everything_ended=quota is None)

    def _trajectory(self, number: int) -> Trajectory:
        group, member = self._episodes[number]
        return group.trajectories[member]

    def _limit(self, trajectory: Trajectory) -> int:
        """Of its tokens after the prompt. An environment may have made the prompt longer."""
        room = self._agent.context - len(trajectory.prompt) if self._agent else self._max_new_tokens
        return min(self._max_new_tokens, room)

    def _go_on(self, number: int, quota: int | None) -> None:
        (group, member), trajectory = self._episodes[number], self._trajectory(number)
        if trajectory.finish or self._error:
            self._sampler.release(number)
        elif self._agent and not trajectory.transcript:
            self._waiting[number] = self._agent.begin(group, member) if group.owner == self._world.rank else None
        else:
            left = self._limit(trajectory) - len(trajectory.tokens)
            prompt, seed, tokens = trajectory.prompt, trajectory.seed, trajectory.tokens
            self._sampler.submit(Request(number, prompt, seed, min(left, quota or left), tokens, trajectory.turn_start))

    def _take(self, number: int, completion: Completion) -> None:
        (group, member), trajectory = self._episodes[number], self._trajectory(number)
        limit = self._limit(trajectory)
        paused = completion.finish == "length" and len(trajectory.tokens) + len(completion.tokens) < limit
        group.trajectories[member] = trajectory.extended(completion, None if paused else completion.finish)
        if self._agent and not paused:
            owns = group.owner == self._world.rank
            self._waiting[number] = self._agent.answer(group, member, limit) if owns else None
        elif not paused:
            self._sampler.release(number)

    def _answered(self, due: set[int]) -> list[int]:
        """Those of the `due` episodes whose jobs are done. Their owners tell the rest of the replica."""
        jobs = {number: job for number in due if (job := self._waiting[number])}
        if self._sampler.idle:
            wait([job.future for job in jobs.values()], _POLL_SECONDS, FIRST_COMPLETED)
        own: dict[int, Trajectory | str] = {}
        for number, job in jobs.items():
            if job.future.done():
                try:
                    own[number] = job.conclude(job.future.result())
                except UserError as error:
                    own[number] = str(error)
        outcomes = {number: x for theirs in self._replicas.ranks.gather(own) for number, x in theirs.items()}
        for number, outcome in outcomes.items():
            del self._waiting[number]
            if isinstance(outcome, str):
                self._error = self._error or outcome
            else:
                group, member = self._episodes[number]
                group.trajectories[member] = outcome
        return sorted(outcomes)

    def _agree(self, everything_ended: bool) -> None:
        """Tell all ranks which episodes have ended, and of any error."""
        candidates = self._own if self._replicas.reports and not everything_ended else []
        ended = [n for n in candidates if n in self._running and n not in self._waiting and self._trajectory(n).finish]
        for error, numbers in self._world.gather((self._error, ended)):
            if error:
                raise SharedError(error)
            for number in numbers:
                del self._running[number]
        if everything_ended:
            self._running.clear()

    def share(self) -> int:
        """Wait for the tools under way, and give every rank what was sampled. Returns the busiest replica's passes."""
        while self._waiting:
            self._answered(set(self._waiting))
        own = {number: self._trajectory(number) for number in self._own if self._replicas.reports}
        outcomes = self._world.gather((self._error, self._sampler.passes))
        if error := next(filter(None, (error for error, _ in outcomes)), None):
            raise SharedError(error)
        share, starts = self._world.share_arrays, self._starts
        tokens = share({n: x.tokens[len(starts[n].tokens) :] for n, x in own.items()})
        logprobs = share({n: x.logprobs[len(starts[n].logprobs) :] for n, x in own.items()})
        finishes = share({n: np.array([_FINISHES.index(x.finish)], np.int8) for n, x in own.items()})
        if self._agent:
            prompts = share({n: x.prompt for n, x in own.items() if not np.array_equal(x.prompt, starts[n].prompt)})
            texts = share({n: np.frombuffer(json.dumps(x.transcript).encode(), np.uint8) for n, x in own.items()})
        for number, ((group, member), start) in enumerate(zip(self._episodes, starts, strict=True)):
            sampled = join(start.tokens, tokens[number]), join(start.logprobs, logprobs[number])
            trajectory = Trajectory(start.prompt, start.seed, *sampled, _FINISHES[finishes[number][0]])
            if self._agent:
                transcript = Transcript(*json.loads(texts[number].tobytes()))
                trajectory = replace(trajectory, prompt=prompts.get(number, start.prompt), transcript=transcript)
            group.trajectories[member] = trajectory
        return max(passes for _, passes in outcomes)
