"""Rejection fine-tuning, as in RAFT (Dong et al. 2023, arXiv:2304.06767).

    loss = the cross-entropy of the `keep` best completions to each prompt

Unlike the paper, a completion must also beat the worst of its group, so a group that is all wrong
teaches nothing.
"""

from torch import Tensor

from nemo_rl.algorithms.online import OnlineAlgorithm
from nemo_rl.algorithms.settings import RFTSettings
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Output


class RFT(OnlineAlgorithm):
    Settings = RFTSettings
    settings: RFTSettings
    compares_within_groups = True

    def select(self, group: list[Episode]) -> list[Episode]:
        ranked = sorted(group, key=lambda episode: episode.reward or 0, reverse=True)
        return [episode for episode in ranked[: self.settings.keep] if episode.reward != ranked[-1].reward]

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        return -batch.token_mean(output["logprobs"]), {}
