"""Implicit language Q-learning (Snell et al. 2022, arXiv:2206.11871).

For each trained token, with Q' the smaller target Q, and V' and G' the value and the return of the next state:

    G    = r + gamma ((1 - lambda) V' + lambda G')
    loss = sum over Q heads of (G - Q)^2 + cql_weight * cross-entropy of softmax(Q)
         + |expectile - 1[Q' < V]| (Q' - V)^2
         + awac_weight * exp(awac_beta (Q' - V)) * cross-entropy of the policy

Decoding draws from `log pi + beta (Q' - V)`. Unlike the paper, and like trlx, one trunk carries the
policy and all heads, and the last term trains that policy. The paper has lambda 0 and a Q head with
weights for each token. Our tied head is `Q = u(h) + e . W h` for a hidden state h and the token's output
embedding e, so steering by it is the output layer applied to `h + beta W h`.
"""

import math
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.settings import ILQLSettings
from nemo_rl.models.kl_curve import BETAS, KLCurve
from nemo_rl.models.spec import Head
from nemo_rl.types.batch import Batch
from nemo_rl.types.policy import Output
from nemo_rl.types.sampler import FinalStates

_MAX_AWAC_WEIGHT = 100
_CALIBRATION_ROWS, _CALIBRATION_STATES = 64, 1024


class ILQL(Algorithm):
    Settings = ILQLSettings
    settings: ILQLSettings
    defaults: ClassVar = {"optim": {"lr": 2e-5}, "generation": {"top_k": 20}}
    stands_alone = False  # its rewards are standardised over the training data
    decoding_settings = frozenset({"beta", "kl_budget"})
    head_settings = frozenset({"q_head", "q_heads", "head_width", "beta", "kl_budget"})

    @property
    def _tied(self) -> bool:
        return self.settings.q_head == "tied"

    @property
    def _qs(self) -> list[str]:
        return ["q1", "q2"][: self.settings.q_heads]

    def heads(self) -> tuple[Head, ...]:
        width, tied = self.head_width(), self._tied
        kind = {
            "tied": tied,
            "scaled": tied,
            "vocabulary": not tied,
            "logprobs": not tied or self.settings.cql_weight > 0,
        }
        return Head("v", width, scaled=tied), *(Head(name, width, target=True, **kind) for name in self._qs)

    def setup(self, stage: str) -> None:
        mean, spread = self.data.statistics.reward_mean, self.data.statistics.reward_std
        self.state |= {"reward_mean": mean, "reward_std": spread or 1.0}
        if self.data.statistics.size and not spread:
            self.warn("flat", f"every training reward is {mean:g}, so ILQL has no signal and can only imitate the data")

    @cached_property
    def _calibration_batch(self) -> Batch:
        return Batch.of(self.collect(self.data.sample(_CALIBRATION_ROWS)))

    def on_train_start(self) -> None:
        if self._tied and self.step == 1 and not self.pretrained.heads.shapes:
            self.policy.measure_head_inputs(self._calibration_batch)

    def prepare(self, batch: Batch) -> Batch:
        # Each bootstrap adds the expectile's optimism and V's error, so `auto` has about one in a row of any length.
        tokens, given = batch.lengths, self.settings.td_lambda
        td_lambda = 1 - 1 / tokens if given == "auto" else torch.full_like(tokens, given, dtype=torch.float32)
        return batch.add(td_lambda=td_lambda).add_by_chunk(self._token_rewards)

    def _token_rewards(self, batch: Batch) -> dict[str, Tensor]:
        rewards = batch.last * batch["rewards"][:, None]
        for row, episode in enumerate(batch.episodes):
            if episode.token_rewards is not None:
                rewards[row, : episode.num_trained] = torch.from_numpy(episode.token_rewards)
        # The mean comes off once, at the end. Taken off each turn, it would change what a further turn is worth.
        rewards = (rewards - batch.last.double() * self.state["reward_mean"]) / self.state["reward_std"]
        return {"token_rewards": rewards.float()}

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        s, mean, v, td_lambda = self.settings, batch.token_mean, output["v"], batch["td_lambda"][:, None]
        bootstrapped = batch["token_rewards"] + s.gamma * (1 - td_lambda) * batch.next(v.detach())
        returns = batch.discounted_sums(bootstrapped, s.gamma * td_lambda)
        advantage = torch.stack([output[f"{q}_target"] for q in self._qs]).amin(0) - v
        weight = (s.awac_beta * advantage.detach()).clamp(max=math.log(_MAX_AWAC_WEIGHT)).exp()
        terms = {
            "q_loss": mean(torch.stack([(output[q] - returns) ** 2 for q in self._qs]).sum(0)),
            "v_loss": mean(torch.where(advantage < 0, 1 - s.expectile, s.expectile) * advantage**2),
            "awac_loss": -mean(weight * output["logprobs"]),
        }
        loss = terms["q_loss"] + terms["v_loss"]
        if "q1_logprobs" in output:
            terms["cql_loss"] = -mean(torch.stack([output[f"{q}_logprobs"] for q in self._qs]).sum(0))
            loss = loss + s.cql_weight * terms["cql_loss"]
        loss = loss + s.awac_weight * terms["awac_loss"]
        return loss, terms | {"q": mean(output["q1"]), "v": mean(v), "advantage_size": mean(advantage.abs())}

    def peak_head_lr(self) -> float | None:
        """Adam changes a layer's output in proportion to its number of inputs."""
        given = self.settings.head_lr
        return min(1e-3, 0.75 / self.pretrained.architecture.hidden) if given == "auto" else given

    def after_updates(self) -> None:
        s = self.settings
        if self.step % s.target_every == 0:
            self.policy.move_targets(max(s.target_rate, s.target_warmup * s.target_every / self.step))

    @property
    def _kl_curve(self) -> KLCurve:
        """The run's latest, else that of the export which it started from. New heads do not steer at all."""
        start = (
            self.pretrained.steering.get("kl_curve", {}) if self.pretrained.heads.shapes else {"kl": [0.0] * len(BETAS)}
        )
        return KLCurve(**self.state.get("kl_curve", start))

    @property
    def beta(self) -> float:
        """The strength of steering as a number."""
        return self._kl_curve.strength(self.settings.beta, self.settings.kl_budget)

    def calibrate(self) -> dict[str, float]:
        step = self.trainer.global_step
        if self.run.steps and (step or self.pretrained.heads.shapes) and self.state.get("calibrated_at") != step:
            batch = self._calibration_batch
            kl = self.policy.average(batch, self._steering_kl, -(-batch.total_tokens // _CALIBRATION_STATES))
            curve = {"kl": np.nan_to_num(kl).tolist(), "row_tokens": batch.total_tokens / len(batch)}
            self.state |= {"kl_curve": curve, "calibrated_at": step}
        measured = self._kl_curve.kl and 0 <= self.beta <= BETAS[-1]
        return {"eval/beta": self.beta} | ({"eval/steering_kl": self._kl_curve.spent(self.beta)} if measured else {})

    def _steering_kl(self, states: FinalStates) -> Tensor:
        """[N, betas]: the KL of the steered policy from the language model, at each of `BETAS`."""
        logprobs = states.logits(states.hidden).log_softmax(1)
        q = states.logits(self._direction(states)) if self._tied else self._advantages(states)
        steered = (torch.add(logprobs, q, alpha=beta).log_softmax(1) for beta in BETAS)
        return torch.stack([(x.exp() * (x - logprobs)).sum(1) for x in steered], 1)

    def _direction(self, states: FinalStates) -> Tensor:
        """The smaller of two heads would not be linear in the hidden state, so tied heads steer by their mean."""
        return torch.stack([states.head(f"{q}_target") for q in self._qs]).mean(0)

    def _advantages(self, states: FinalStates) -> Tensor:
        return torch.stack([states.head(f"{q}_target") for q in self._qs]).amin(0) - states.head("v")

    def steer(self, states: FinalStates) -> Tensor:
        if self._tied:
            return states.logits(states.hidden + self.beta * self._direction(states))
        return states.logits(states.hidden).log_softmax(1) + self.beta * self._advantages(states)
