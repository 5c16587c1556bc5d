"""Group relative policy optimization (Shao et al. 2024, arXiv:2402.03300).

    A    = (reward - the group's mean) / the group's standard deviation
    loss = -w min(ratio A, clip(ratio) A) + kl_weight (e^d - d - 1),  d = log pi_ref - log pi

Here w is the truncated importance ratio of the old policy over the sampler. The paper averages within each completion
first. Here every token of an update counts the same, so a long wrong completion is not punished less for each token
than a short one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from nemo_rl.algorithms.online import OnlineAlgorithm, clipped, ratio
from nemo_rl.algorithms.settings import GRPOSettings
from nemo_rl.data.rows import Row
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Output

_MAX_LOG_RATIO = 20  # keeps e^d finite


class GRPO(OnlineAlgorithm):
    Settings: ClassVar[type[GRPOSettings]] = GRPOSettings
    settings: GRPOSettings
    compares_within_groups = True

    @property
    def needs_reference(self) -> bool:
        return self.settings.kl_weight > 0

    def collect(self, rows: Sequence[Row]) -> list[Episode]:
        episodes = super().collect(rows)
        if all(map(self._is_masked, episodes)):
            return []
        # A subclass's own loss or advantages may learn from a group with equal rewards, and so does the KL term.
        is_ours = type(self).loss is GRPO.loss and type(self).prepare is GRPO.prepare
        rewards = {episode.row: episode.reward for episode in episodes}
        varied = {episode.row for episode in episodes if episode.reward != rewards[episode.row]}
        if not is_ours or self.needs_reference:
            varied = set(rewards)
        return [x if x.row in varied and not self._is_masked(x) else replace(x, skipped=True) for x in episodes]

    def _is_masked(self, episode: Episode) -> bool:
        return self.settings.mask_truncated and episode.truncated

    def advantages(self, rewards: Tensor) -> Tensor:
        """For the rewards of one group, of which at least two differ."""
        centred = rewards - rewards.mean()
        return centred / (rewards.std(correction=0) + 1e-8) if self.settings.scale_rewards == "group" else centred

    def prepare(self, batch: Batch) -> Batch:
        groups = batch["rewards"].split(batch["group"].unique_consecutive(return_counts=True)[1].tolist())
        advantages = torch.cat([0 * group if (group == group[0]).all() else self.advantages(group) for group in groups])
        if self.settings.scale_rewards == "batch":
            advantages /= batch["rewards"].std(correction=0) + 1e-8
        batch = batch.add(advantages=batch.per_token(advantages.float()))
        kept = [number for number, episode in enumerate(batch.episodes) if not self._is_masked(episode)]
        return batch if len(kept) == len(batch) else batch.take(kept)

    def objective(self, batch: Batch, output: Output) -> tuple[Tensor, Tensor]:
        """The policy loss of each token, which is zero where the advantage is; and whether a clip holds the token."""
        s = self.settings
        return clipped(ratio(batch, output), self.corrected_advantages(batch), s.clip, s.clip_high or s.clip)

    def average(self, batch: Batch, losses: Tensor) -> Tensor:
        return batch.token_mean(losses)

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        losses, held = self.objective(batch, output)
        metrics = {"policy_loss": self.average(batch, losses), "clip_share": batch.token_mean(held)}
        if not self.needs_reference:
            return metrics["policy_loss"], metrics
        gap = (batch["reference_logprobs"] - output["logprobs"]).clamp(max=_MAX_LOG_RATIO)
        metrics["kl_loss"] = self.average(batch, gap.expm1() - gap)
        return metrics["policy_loss"] + self.settings.kl_weight * metrics["kl_loss"], metrics
