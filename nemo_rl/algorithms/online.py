"""What online algorithms share: rollouts, rewards, and measures of how far the policy has moved."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl import console
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.settings import OnlineSettings
from nemo_rl.batch import Batch, Episode
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError
from nemo_rl.experience import make_experience
from nemo_rl.policy import Blueprint, Output

_MOSTLY_CUT = 0.9


class OnlineAlgorithm(Algorithm):
    """`loss` can count on `old_logprobs`, and on `reference_logprobs` if `needs_reference`."""

    Settings = OnlineSettings
    answers = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._warned = False

    def check_training(self) -> None:
        if not self.panel.weights:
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

    def blueprint(self) -> Blueprint:
        temperature = self.generation.temperature
        return super().blueprint().changed(reference=self.needs_reference, entropy=True, temperature=temperature)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"reward": self.panel.weights, "reward.label": self.reward.label}

    def select(self, group: list[Episode]) -> list[Episode]:
        """The scored replies to one prompt that are trained on."""
        return group

    def collect(self, rows: Sequence[Row]) -> list[Episode]:
        size = self.settings.group_size
        rollouts = self.roll_out([row for row in rows for _ in range(size)])
        rewards, metrics = self.judge(rollouts, size)
        if scored := [reward for reward in rewards if reward is not None]:
            metrics["reward_std"] = float(np.std(scored))
        else:
            self.count_bad_step("every reward was None")
        self.metrics |= {f"rollout/{name}": value for name, value in metrics.items()}
        if metrics["cut_share"] > _MOSTLY_CUT and not self._warned:
            self._warned = True
            console.say(
                f"warning: {metrics['cut_share']:.0%} of replies were cut at "
                f"generation.max_new_tokens={self.generation.max_new_tokens}"
            )
        episodes = rollouts.episodes(rewards, size)
        groups = [[e for e in episodes[n : n + size] if e.reward is not None] for n in range(0, len(episodes), size)]
        return [episode for group in groups if group for episode in self.select(group)]

    def experience(self, episodes: Sequence[Episode]) -> Batch:
        # In a lone update the policy is still the one that sampled, so its own output serves as the old one.
        lone = self.passes == (1, 1) and not any(plan.heads for plan in self.blueprints().values())
        scorers = [] if lone else list(self.policies.values())
        batch = make_experience(episodes, self.passes[1], scorers, self.policy if self.needs_reference else None)
        if not lone:
            self.metrics |= {name: value.item() for name, value in _drift(batch).items()}
        return batch

    def update(self, batch: Batch, lr: float) -> dict[str, float]:
        return self.policy.update(batch, self._measured_loss, lr)

    def _measured_loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        measures = {}
        if "old_logprobs" not in batch:
            batch = batch.add(**{f"old_{name}": values.detach() for name, values in output.items()})
            measures = _drift(batch)
        loss, metrics = self.loss(batch, output)
        return loss, metrics | measures | {"ratio": batch.token_mean(ratio(batch, output))}


def _drift(batch: Batch) -> dict[str, Tensor]:
    old = batch["old_logprobs"]
    measures = {
        "rollout/entropy": batch.token_mean(batch["old_entropy"]),
        "rollout/sampler_gap": batch.token_mean((old - batch["sampled"]).abs()),
    }
    if "reference_logprobs" in batch:
        measures["rollout/kl"] = batch.row_mean(batch.row_sum(old - batch["reference_logprobs"]))
    return measures


def ratio(batch: Batch, output: Output) -> Tensor:
    return (output["logprobs"] - batch["old_logprobs"]).exp()


def clipped_objective(batch: Batch, output: Output, clip: float) -> dict[str, Tensor]:
    """PPO's policy loss on the column `advantages`, and the share of tokens on which the clip holds."""
    change = ratio(batch, output)
    free, held = change * batch["advantages"], change.clamp(1 - clip, 1 + clip) * batch["advantages"]
    return {
        "policy_loss": -batch.token_mean(torch.minimum(free, held)),
        "clip_share": batch.token_mean((held < free).float()),
    }
