"""Implicit language Q-learning (Snell et al. 2022, arXiv:2206.11871).

For each chosen token, with Q' the smaller target Q and V' the value of the next state:

    loss = sum over Q heads of (r + gamma V' - Q)^2 + cql_weight * cross-entropy of softmax(Q)
         + |expectile - 1[Q' < V]| (Q' - V)^2
         + awac_weight * exp(awac_beta (Q' - V)) * cross-entropy of the policy

Decoding draws from `log pi + beta (Q' - V)`. Unlike the paper, and like trlx, one trunk carries the
policy and all heads, and the last term trains that policy. Rewards are standardised over the data
set and fall on an episode's last token.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor

from nemo_rl import console
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.settings import ILQLSettings
from nemo_rl.batch import Batch
from nemo_rl.policy import Head, Output

_MAX_AWAC_WEIGHT = 100


class ILQL(Algorithm):
    Settings = ILQLSettings
    settings: ILQLSettings
    defaults: ClassVar = {"generation": {"top_k": 20}}
    stands_alone = False  # its rewards are standardised over the training data
    decoding_settings = frozenset({"beta"})
    head_settings = frozenset({"q_heads", "head_width", "beta"})

    @property
    def _qs(self) -> list[str]:
        return ["q1", "q2"][: self.settings.q_heads]

    def heads(self) -> tuple[Head, ...]:
        width = self.head_width()
        return Head("v", width), *(Head(name, width, vocabulary=True, target=True) for name in self._qs)

    def setup(self, stage: str) -> None:
        mean, spread = self.data.reward_mean, self.data.reward_std
        self.state |= {"reward_mean": mean, "reward_std": spread or 1.0}
        if self.data.size and not spread:
            console.say(f"warning: every training reward is {mean:g}, so ILQL can only imitate the data")

    def prepare(self, batch: Batch) -> Batch:
        rewards = (batch["rewards"] - self.state["reward_mean"]) / self.state["reward_std"]
        return batch.add(token_rewards=batch.last * rewards[:, None].float())

    def _target_q(self, heads: dict[str, Tensor]) -> Tensor:
        first, *others = (heads[f"{name}_target"] for name in self._qs)
        return torch.minimum(first, *others) if others else first

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        s, mean, v = self.settings, batch.token_mean, output["v"]
        returns = batch["token_rewards"] + s.gamma * batch.next(v.detach())
        advantage = self._target_q(output) - v
        weight = (s.awac_beta * advantage.detach()).clamp(max=math.log(_MAX_AWAC_WEIGHT)).exp()
        terms = {
            "q_loss": mean(torch.stack([(output[q] - returns) ** 2 for q in self._qs]).sum(0)),
            "v_loss": mean(torch.where(advantage < 0, 1 - s.expectile, s.expectile) * advantage**2),
            "cql_loss": -mean(torch.stack([output[f"{q}_logprobs"] for q in self._qs]).sum(0)),
            "awac_loss": -mean(weight * output["logprobs"]),
        }
        loss = terms["q_loss"] + terms["v_loss"] + s.cql_weight * terms["cql_loss"] + s.awac_weight * terms["awac_loss"]
        return loss, terms | {"q": mean(output["q1"]), "v": mean(v), "advantage_size": mean(advantage.abs())}

    def after_updates(self) -> None:
        if self.step % self.settings.target_every == 0:
            self.policy.move_targets(self.settings.target_rate)

    def steer(self, logprobs: Tensor, heads: dict[str, Tensor]) -> Tensor:
        return logprobs + self.settings.beta * (self._target_q(heads) - heads["v"])
