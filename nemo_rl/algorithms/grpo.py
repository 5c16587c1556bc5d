"""Group relative policy optimization (Shao et al. 2024, arXiv:2402.03300).

    A    = (reward - the group's mean) / the group's standard deviation
    loss = -min(ratio A, clip(ratio) A) + kl_weight (e^d - d - 1),  d = log pi_ref - log pi

The paper averages within each completion first. Here every token of an update counts the same, so a
long wrong answer is not punished less for each token than a short one.
"""

import torch
from torch import Tensor

from nemo_rl.algorithms.online import OnlineAlgorithm, clipped_objective
from nemo_rl.algorithms.settings import GRPOSettings
from nemo_rl.types.batch import Batch
from nemo_rl.types.policy import Output

_MAX_LOG_RATIO = 20  # keeps e^d finite


class GRPO(OnlineAlgorithm):
    Settings = GRPOSettings
    settings: GRPOSettings
    compares_within_groups = True

    @property
    def needs_reference(self) -> bool:
        return self.settings.kl_weight > 0

    def advantages(self, rewards: Tensor) -> Tensor:
        """For the rewards of one group, of which at least two differ."""
        return (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-8)

    def prepare(self, batch: Batch) -> Batch:
        groups = batch["rewards"].split(batch["group"].unique_consecutive(return_counts=True)[1].tolist())
        flat = [bool((group == group[0]).all()) for group in groups]
        self.metrics["rollout/flat_groups"] = sum(flat) / len(flat)
        advantages = [0 * group if equal else self.advantages(group) for group, equal in zip(groups, flat, strict=True)]
        return batch.add(advantages=batch.per_token(torch.cat(advantages).float()))

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        metrics = clipped_objective(batch, output, self.settings.clip)
        if not self.needs_reference:
            return metrics["policy_loss"], metrics
        gap = (batch["reference_logprobs"] - output["logprobs"]).clamp(max=_MAX_LOG_RATIO)
        metrics["kl_loss"] = batch.token_mean(gap.expm1() - gap)
        return metrics["policy_loss"] + self.settings.kl_weight * metrics["kl_loss"], metrics
