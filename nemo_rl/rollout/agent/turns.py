"""What happens between the model's turns, on the rank that owns the episode.

The user's code runs on other threads. The tokenizer is used only on the calling one.
"""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.messages import Chat
from nemo_rl.errors import UserError
from nemo_rl.rollout.agent.call_formats import ToolCall
from nemo_rl.rollout.agent.dialect import Dialect, encodable
from nemo_rl.rollout.agent.invocation import Invocation
from nemo_rl.rollout.agent.toolbox import RESET, USER, Toolbox
from nemo_rl.rollout.rewards.arguments import copied
from nemo_rl.rollout.settings import RolloutSettings
from nemo_rl.rollout.trajectory import RolloutGroup, Trajectory, Transcript, join

_MAX_CALLS = 32  # of one turn, each of which takes a thread


class ToolJob(NamedTuple):
    future: Future[Any]
    conclude: Callable[[Any], Trajectory]  # takes the future's result


class _Result(NamedTuple):
    text: str | None
    failed: bool = False
    shortened: bool = False


class Agent:
    def __init__(self, toolbox: Toolbox, settings: RolloutSettings, encoder: ChatEncoder, context: int) -> None:
        """`context` is the most tokens that an episode may have."""
        self._toolbox, self._settings, self._encoder, self.context = toolbox, settings, encoder, context
        self._dialect, self.has_environment = Dialect(encoder, toolbox.schemas), bool(toolbox.factory)

    @contextmanager
    def working(self) -> Iterator[None]:
        self._threads = ThreadPoolExecutor(self._settings.concurrency)
        try:
            yield
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def begin(self, group: RolloutGroup, member: int) -> ToolJob:
        """Make the episode's environment, which may add to its prompt."""

        def conclude(observation: str | None) -> Trajectory:
            assert group.row.conversation
            trajectory = replace(group.trajectories[member], transcript=Transcript(observation, [], [], []))
            if not observation:
                return trajectory
            if len(prompt := self._dialect.opened(group.row.conversation, observation)) >= self.context:
                raise UserError(
                    f"the environment's reset made a prompt of {len(prompt):,} tokens, and the model has "
                    f"{self.context:,} positions. The row's prompt is {group.row.prompt!r:.120}."
                )
            return replace(trajectory, prompt=prompt)

        return ToolJob(self._threads.submit(self._reset, group, member), conclude)

    def _reset(self, group: RolloutGroup, member: int) -> str | None:
        if not self.has_environment:
            return None
        row, timeout = group.row, self._settings.timeout
        columns = {"prompt": copy.deepcopy(row.prompt)} | {name: copied(x) for name, x in row.extra.items()}
        try:
            environment = group.environments[member] = Invocation(self._toolbox.factory, timeout).result()
            observation = Invocation(lambda: environment.reset(**columns), timeout).result()
        except Exception as error:
            raise UserError(
                f"the environment could not be made and {RESET} for the prompt {row.prompt!r:.120}: "
                f"{type(error).__name__}: {error}"
            ) from error
        if not isinstance(observation, str | None):
            raise UserError(f"the environment's {RESET} must return a string or None, not {observation!r:.60}")
        return observation and encodable(observation)

    def answer(self, group: RolloutGroup, member: int, max_new_tokens: int) -> ToolJob:
        """The model has ended a turn. The trajectory that results is unfinished if another turn follows."""
        trajectory, environment = group.trajectories[member], group.environments.get(member)
        assert trajectory.transcript and group.row.conversation
        before = join(trajectory.prompt, trajectory.tokens[: trajectory.turn_start])
        tokens = trajectory.tokens[trajectory.turn_start :].tolist()
        said, ending = (tokens[:-1], tokens[-1:]) if trajectory.finish == "eos" else (tokens, [])
        text = self._encoder.completion_text(before, said, ())
        message, calls = self._dialect.read(before, text, self._encoder.decode(ending))
        if trajectory.finish == "length":
            message, calls = {"role": "assistant", "content": text}, []
        if written := [
            {"type": "function", "function": {"name": x.name, "arguments": x.arguments}} for x in calls if not x.fault
        ]:
            message |= {"tool_calls": written}
        elif calls:
            message |= {"content": text}
        transcript = trajectory.transcript._replace(messages=[*trajectory.transcript.messages, message])
        trajectory = replace(trajectory, transcript=transcript)
        last = trajectory.turns == self._settings.max_turns
        if last or trajectory.finish == "length" or not (calls or self._toolbox.has_user):
            done: Future[Any] = Future()
            done.set_result(None)
            return ToolJob(done, lambda _: replace(trajectory, finish="turns") if calls else trajectory)
        if not calls:
            future = self._threads.submit(self._call_method, environment, USER, {"content": message["content"]})
            return ToolJob(future, lambda result: self._with_user(group, trajectory, result, max_new_tokens))
        calls = [self._vetted(call, number) for number, call in enumerate(calls)]
        results = self._threads.submit(self._call_all, environment, calls)
        return ToolJob(results, lambda found: self._with_results(group, trajectory, calls, found, max_new_tokens))

    def _vetted(self, call: ToolCall, number: int) -> ToolCall:
        if call.fault:
            return call
        if call.name not in self._toolbox.names:
            fault = f"There is no tool {call.name:.100}. The tools are: {', '.join(self._toolbox.names)}."
            return call._replace(name="unknown", fault=fault)
        return call if number < _MAX_CALLS else call._replace(fault=f"A turn may make {_MAX_CALLS} calls.")

    def _call_all(self, environment: Any, calls: Sequence[ToolCall]) -> list[_Result]:
        """Functions run side by side. The environment has a state, so its methods run in the order of their calls."""
        functions = self._toolbox.functions
        started = {
            number: self._start(functions[call.name], call.arguments)
            for number, call in enumerate(calls)
            if call.name in functions and not call.fault
        }
        results = []
        for number, call in enumerate(calls):
            if call.fault:
                results.append(self._failure(call.fault))
            elif number in started:
                results.append(self._wait(started[number]))
            else:
                results.append(self._call_method(environment, call.name, call.arguments))
        return results

    def _call_method(self, environment: Any, name: str, arguments: dict[str, Any]) -> _Result:
        if name == USER:
            return self._wait(
                Invocation(lambda: environment.get_user_message(arguments["content"]), self._settings.timeout)
            )
        return self._wait(self._start(getattr(environment, name), arguments))

    def _start(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Invocation:
        return Invocation(lambda: function(**copy.deepcopy(arguments)), self._settings.timeout)

    def _wait(self, invocation: Invocation) -> _Result:
        try:
            value = invocation.result()
            return _Result(None) if value is None else self._limited(str(value))
        except Exception as error:
            return self._failure(str(error))

    def _failure(self, cause: str) -> _Result:
        """In the form that TRL shows to the model."""
        return self._limited(str({"error": cause}))._replace(failed=True)

    def _limited(self, text: str) -> _Result:
        limit = self._settings.max_result_characters
        if len(text) <= limit:
            return _Result(encodable(text))
        kept = (
            f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[len(text) - (limit + 1) // 2 :]}"
        )
        return _Result(encodable(kept), shortened=True)

    def _with_results(
        self,
        group: RolloutGroup,
        trajectory: Trajectory,
        calls: list[ToolCall],
        results: list[_Result],
        max_new_tokens: int,
    ) -> Trajectory:
        transcript, replies = trajectory.transcript, []
        assert transcript
        for call, result in zip(calls, results, strict=True):
            transcript = _noted(transcript, call, result, call.name in self._toolbox.methods and not call.fault)
            call_id = call.id if re.fullmatch("[a-zA-Z0-9]{9}", call.id or "") else f"call{transcript.calls % 10**5:05}"
            replies.append({"role": "tool", "name": call.name, "tool_call_id": call_id, "content": str(result.text)})
        return self._continued(group, replace(trajectory, transcript=transcript), replies, max_new_tokens)

    def _with_user(
        self, group: RolloutGroup, trajectory: Trajectory, result: _Result, max_new_tokens: int
    ) -> Trajectory:
        assert trajectory.transcript
        call = ToolCall(USER, {"content": trajectory.transcript.messages[-1]["content"]})
        trajectory = replace(trajectory, transcript=_noted(trajectory.transcript, call, result, True))
        if result.failed or result.text is None:
            return trajectory
        return self._continued(group, trajectory, [{"role": "user", "content": result.text}], max_new_tokens)

    def _continued(self, group: RolloutGroup, trajectory: Trajectory, replies: Chat, max_new_tokens: int) -> Trajectory:
        """With the replies added. If they leave no room for a token, the episode ends before them as truncated."""
        transcript, tokens = trajectory.transcript, trajectory.tokens
        assert transcript and group.row.conversation
        ids = self._dialect.bridge(group.row.conversation, replies, int(tokens[-1]))
        if (end := len(tokens) + len(ids)) >= max_new_tokens:
            return replace(trajectory, finish="length")
        transcript = transcript._replace(
            messages=transcript.messages + replies, inserted=[*transcript.inserted, [len(tokens), end]]
        )
        return replace(trajectory, tokens=join(tokens, np.array(ids, np.int32)), finish=None, transcript=transcript)

    def restore(self, groups: Sequence[RolloutGroup]) -> list[list[bool]]:
        """Bring new environments to where those of a checkpoint were, by making their calls again.

        Tells for each episode whether its environment answered as it did then.
        """

        def replay(group: RolloutGroup, member: int) -> bool:
            if not (transcript := group.trajectories[member].transcript):
                return True
            return self._reset(group, member) == transcript.observation and all(
                self._call_method(group.environments[member], name, arguments).text == text
                for name, arguments, text in transcript.history
            )

        with self.working():
            futures = [[self._threads.submit(replay, x, n) for n in range(len(x.trajectories))] for x in groups]
            return [[future.result() for future in own] for own in futures]


def _noted(transcript: Transcript, call: ToolCall, result: _Result, of_environment: bool) -> Transcript:
    failure = f"{call.name}: {result.text:.200}" if result.failed else None
    return transcript._replace(
        history=transcript.history + [[call.name, call.arguments, result.text]] * of_environment,
        calls=transcript.calls + 1,
        failures=transcript.failures + result.failed,
        shortened=transcript.shortened + result.shortened,
        first_failure=transcript.first_failure or failure,
    )
