"""What online algorithms share: rollouts, rewards, and measures of how far the policy has moved."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from nemo_rl import console
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.settings import OnlineSettings
from nemo_rl.data.rows import Row
from nemo_rl.errors import SharedError, UserError
from nemo_rl.models.spec import ModelSpec
from nemo_rl.rollout.experience import make_experience
from nemo_rl.rollout.log import RolloutLog
from nemo_rl.rollout.rollouts import Rollouts
from nemo_rl.rollout.source import StepPlan
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Output

_OFTEN_TRUNCATED = 0.2
_OFTEN_FAILED = 0.5
_MAX_FLAT_GROUPS = 256


class OnlineAlgorithm(Algorithm):
    """`loss` can count on `old_logprobs`, and on `reference_logprobs` if `needs_reference`."""

    Settings = OnlineSettings
    answers = None
    defaults: ClassVar = {"optim": {"lr": 1e-6}}
    compares_within_groups: ClassVar[bool] = False  # whether a group with equal rewards teaches it nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state |= {"had_signal": False, "flat_groups": 0, "first_reward": None}

    def check_training(self) -> None:
        super().check_training()
        if not self.reward_manager.weights:
            raise UserError("online training needs a reward: set reward.fn=file.py:name or reward.model")
        if self.generation.temperature == 0:
            raise UserError(
                "generation.temperature=0 cannot explore. For greedy evaluation set generation.eval.temperature=0."
            )

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def passes(self) -> tuple[int, int]:
        return self.settings.epochs, self.settings.minibatches

    def model_spec(self) -> ModelSpec:
        temperature = self.generation.temperature
        return super().model_spec().changed(reference=self.needs_reference, entropy=True, temperature=temperature)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"reward": self.reward_manager.weights, "reward.label": self.reward.label}

    def contents(self) -> dict[str, Any]:
        return {
            "reward.model": [
                classifier.fingerprint(self.run.ranks.map) for classifier in self.reward_manager.classifiers
            ]
        }

    def select(self, group: list[Episode]) -> list[Episode]:
        """The scored completions to one prompt that are trained on."""
        return group

    def step_plan(self) -> StepPlan:
        return StepPlan(self.generation, self.settings.group_size, self.rollout.max_staleness)

    def collect(self, rows: Sequence[Row]) -> list[Episode]:
        rollouts, scored = self.rollouts.for_step(self.step, rows, self.step_plan())
        self.rollout_log = RolloutLog(self.step, rollouts, scored, self.rollout.log_groups)
        groups = [[e for e in group if e.reward is not None] for group in rollouts.episodes(scored.rewards)]
        rewards: list[list[Any]] = [[episode.reward for episode in group] for group in groups if group]
        metrics = {"turns": 1.0} | scored.metrics() | rollouts.statistics()
        metrics["decode_steps"] = self.rollouts.decode_steps
        metrics["staleness"] = float(np.mean([self.step - group.began for group in rollouts.groups]))
        if rewards:
            metrics["reward_std"] = float(np.std(np.concatenate(rewards)))
        else:
            self.count_bad_step("every reward was None")
        if rewards and self.compares_within_groups:
            metrics["flat_groups"] = float(np.mean([len(set(group)) == 1 for group in rewards]))
        self.metrics |= {f"rollout/{name}": value for name, value in metrics.items()}
        self._warn_of_rollouts(rollouts, metrics)
        self._watch_for_signal(rewards)
        return [episode for group in groups if group for episode in self.select(group)]

    def _warn_of_rollouts(self, rollouts: Rollouts, metrics: dict[str, float]) -> None:
        if metrics["cut_share"] > _OFTEN_TRUNCATED and not self.run.is_task:  # a task's limit is meant
            limit = f"generation.max_new_tokens={self.generation.max_new_tokens}"
            self.warn(
                "truncated", f"at step {self.step}, {metrics['cut_share']:.0%} of completions were truncated at {limit}"
            )
        if metrics.get("tool_failures", 0) > _OFTEN_FAILED * metrics.get("tool_calls", 0):
            first = next(
                x.transcript.first_failure for x in rollouts.trajectories if x.transcript and x.transcript.failures
            )
            fraction = metrics["tool_failures"] / metrics["tool_calls"]
            self.warn(
                "tools",
                f"at step {self.step}, {fraction:.0%} of tool calls failed, such as {console.printable(str(first))}",
            )

    def _watch_for_signal(self, groups: list[list[Any]]) -> None:
        state = self.state
        if state["had_signal"] or not groups:
            return
        state["first_reward"] = groups[0][0] if state["first_reward"] is None else state["first_reward"]
        others = [] if self.compares_within_groups else [state["first_reward"]]
        if any(len({*group, *others}) > 1 for group in groups):
            state["had_signal"] = True
            return
        state["flat_groups"] += len(groups)
        if sum(map(len, groups)) > 1:
            self.warn("flat", f"{self._flat_rewards} at step {self.step}, so that step had nothing to learn from")
        if state["flat_groups"] >= _MAX_FLAT_GROUPS:
            raise SharedError(self._no_signal)

    @property
    def _flat_rewards(self) -> str:
        within = "the completions of each prompt" if self.compares_within_groups else "all completions"
        return f"{within} got the same reward"

    @property
    def _no_signal(self) -> str:
        return (
            f"the run had no signal to learn from: on all its {self.state['flat_groups']} prompts, "
            f"{self._flat_rewards}. Check the reward on the samples in completions/. If they are truncated, raise "
            "generation.max_new_tokens, and if they are all alike, generation.temperature."
        )

    def check_learned(self) -> None:
        if self.state["flat_groups"] and not self.state["had_signal"]:
            self.warn("no signal", self._no_signal)

    def experience(self, episodes: Sequence[Episode]) -> Batch:
        # With one update a step, the policy is still the one that sampled, so its own output serves as the old one.
        on_policy = self.passes == (1, 1) and not any(spec.heads for spec in self.model_specs().values())
        scorers = [] if on_policy else list(self.policies.values())
        batch = make_experience(episodes, self.passes[1], scorers, self.policy if self.needs_reference else None)
        if not on_policy and (live := [n for n, episode in enumerate(episodes) if not episode.skipped]):
            terms = [_drift(chunk) for _, chunk in batch.take(live).chunks()]
            self.metrics |= {name: sum(term[name].item() for term in terms) for name in terms[0]}
        return batch

    def update(self, batch: Batch, lr: float) -> dict[str, float]:
        live = sum(episode.num_trained for episode in batch.episodes if not episode.skipped)

        def measured_loss(part: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
            is_old = "old_logprobs" not in part
            if is_old:
                part = part.add(**{f"old_{name}": values.detach() for name, values in output.items()})
            seen = replace(part, total_tokens=live)  # a measure of the policy is a mean over the tokens that it ran on
            measures = (_drift(seen) if is_old else {}) | {"ratio": seen.token_mean(ratio(part, output))}
            loss, metrics = self.loss(part, output)
            return loss, metrics | measures

        return self.policy.update(batch, measured_loss, lr, self.head_lr())

    def corrected_advantages(self, batch: Batch) -> Tensor:
        """The column `advantages`, times the truncated importance ratio of the trained policy over the sampler.

        The two differ by rounding, by top-k and top-p, and by the updates since a stale token was drawn.
        """
        if (cap := self.settings.importance_cap) is None:
            return batch["advantages"]
        return batch["advantages"] * (batch["old_logprobs"] - batch["sampler_logprobs"]).exp().clamp(max=cap)


def _drift(batch: Batch) -> dict[str, Tensor]:
    old = batch["old_logprobs"]
    measures = {
        "rollout/entropy": batch.token_mean(batch["old_entropy"]),
        "rollout/sampler_gap": batch.token_mean((old - batch["sampler_logprobs"]).abs()),
    }
    if "reference_logprobs" in batch:
        measures["rollout/kl"] = batch.row_mean(batch.row_sum(old - batch["reference_logprobs"]))
    return measures


def ratio(batch: Batch, output: Output) -> Tensor:
    return (output["logprobs"] - batch["old_logprobs"]).exp()


def clipped(change: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's policy loss for each token, and whether the clip holds it."""
    free, held = change * advantages, change.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(free, held), (held < free).float()
