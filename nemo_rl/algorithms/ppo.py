"""Proximal policy optimization (Schulman et al. 2017), for text as in Ziegler et al. 2019, arXiv:1909.08593.

    r     = -kl_weight (log pi_old - log pi_ref), plus on the last token the reward, less the mean of all so far
    A     = whitened generalised advantage estimates of r; R = A + V_old before whitening
    loss  = -w min(ratio A, clip(ratio) A) + value_weight / 2 * max((V - R)^2, (clip(V) - R)^2)

Here w is the truncated importance ratio of the old policy over the sampler. Returns run over the sampled tokens, and
pass over what a tool wrote between them. A completion that is truncated at the length limit
ends its episode like any other.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.algorithms.online import OnlineAlgorithm, clipped, ratio
from nemo_rl.algorithms.settings import PPOSettings
from nemo_rl.models.spec import Head, ModelSpec
from nemo_rl.types.batch import Batch
from nemo_rl.types.policy import Output

_LEAST_HEAD_LR = 3e-5


class PPO(OnlineAlgorithm):
    Settings = PPOSettings
    settings: PPOSettings

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state |= {"reward_count": 0, "reward_mean": 0, "reward_m2": 0}

    @property
    def kl_weight(self) -> float:
        """The setting's value, until it has adapted to `kl_target`."""
        return self.state.get("kl_weight", self.settings.kl_weight)

    @property
    def needs_reference(self) -> bool:
        return self.settings.kl_weight > 0

    def heads(self) -> tuple[Head, ...]:
        return (Head("value", self.head_width()),)

    def peak_head_lr(self) -> float | None:
        """A new head would stay near zero at the learning rate that suits a trained model."""
        given = self.settings.head_lr
        return self.optim.lr and max(self.optim.lr, _LEAST_HEAD_LR) if given == "auto" else given

    def model_specs(self) -> dict[str, ModelSpec]:
        spec = self.model_spec()
        if self.settings.critic == "shared":
            return {"policy": spec}
        return {"policy": spec.changed(heads=()), "critic": spec.changed(language=False, reference=False)}

    def prepare(self, batch: Batch) -> Batch:
        s = self.settings
        mean, spread = self._running_statistics(batch["rewards"])
        scores = (batch["rewards"] - mean * s.center_rewards) / (spread if s.scale_rewards else 1)
        scores = scores.clamp(-s.reward_clip, s.reward_clip) if s.reward_clip else scores
        batch = batch.add(scores=scores.float()).add_by_chunk(self._advantages)
        if self.needs_reference:
            self.metrics["rollout/kl_weight"] = self.kl_weight
        variance, centre = batch.variance_and_mean("advantages")
        if (of_returns := batch.variance_and_mean("returns")[0]) > 0:
            self.metrics["train/explained_variance"] = 1 - variance / of_returns
        if not s.whiten:
            return batch
        return batch.add_by_chunk(lambda x: {"advantages": (x["advantages"] - centre) * (variance + 1e-8) ** -0.5})

    def _advantages(self, batch: Batch) -> dict[str, Tensor]:
        s, values, rewards = self.settings, batch["old_value"], batch.last * batch["scores"][:, None]
        if self.needs_reference:
            rewards -= self.kl_weight * (batch["old_logprobs"] - batch["reference_logprobs"])
        advantages = batch.discounted_sums(rewards + s.gamma * batch.next(values) - values, s.gamma * s.gae_lambda)
        return {"advantages": advantages, "returns": advantages + values}

    def _running_statistics(self, rewards: Tensor) -> tuple[float, float]:
        """The mean and standard deviation of all rewards so far, these included."""
        state = self.state
        for reward in rewards.tolist():
            state["reward_count"] += 1
            step = reward - state["reward_mean"]
            state["reward_mean"] += step / state["reward_count"]
            state["reward_m2"] += step * (reward - state["reward_mean"])
        return state["reward_mean"], (state["reward_m2"] / state["reward_count"]) ** 0.5 or 1.0

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        clip = self.settings.clip
        losses, held = clipped(ratio(batch, output), self.corrected_advantages(batch), clip, clip)
        metrics = {"policy_loss": batch.token_mean(losses), "clip_share": batch.token_mean(held)}
        loss = metrics["policy_loss"]
        if self.settings.entropy_weight:
            loss = loss - self.settings.entropy_weight * batch.token_mean(output["entropy"])
        if "value" not in output:
            return loss, metrics
        value_loss, value_metrics = self._value_loss(batch, output)
        return loss + value_loss, metrics | value_metrics

    def _value_loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        value, old, returns, clip = output["value"], batch["old_value"], batch["returns"], self.settings.value_clip
        held = value.clamp(old - clip, old + clip)
        loss = batch.token_mean(torch.maximum((value - returns) ** 2, (held - returns) ** 2)) / 2
        return self.settings.value_weight * loss, {"value_loss": loss}

    def update(self, batch: Batch, lr: float) -> dict[str, float]:
        metrics = super().update(batch, lr)
        if "critic" not in self.policies:
            return metrics
        critic = self.policies["critic"].update(batch, self._value_loss, lr, self.head_lr())
        norm = float(np.hypot(metrics["grad_norm"], critic["grad_norm"]))
        return metrics | critic | {"loss": metrics["loss"] + critic["loss"], "grad_norm": norm}

    def after_updates(self) -> None:
        s = self.settings
        if s.kl_target and self.needs_reference:
            kl, samples = self.metrics["rollout/kl"], self.metrics["train/episodes"]
            self.state["kl_weight"] = adapt(self.kl_weight, kl, s.kl_target, samples / s.kl_horizon)


def adapt(weight: float, kl: float, target: float, fraction_of_horizon: float) -> float:
    return weight * (1 + min(max(kl / target - 1, -0.2), 0.2) * min(fraction_of_horizon, 1))
