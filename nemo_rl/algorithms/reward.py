"""A reward model (Ouyang et al. 2022, arXiv:2203.02155): a linear score of the last token's hidden state.

    loss = -log sigmoid(r_chosen - r_rejected) + center_weight (r_chosen + r_rejected)^2

The score starts at zero, unless the model is a reward model already.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.preference import logistic, standing
from nemo_rl.algorithms.settings import RewardModelSettings
from nemo_rl.models.spec import SCORE_HEAD, ModelSpec
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Output


class Reward(Algorithm):
    Settings = RewardModelSettings
    settings: RewardModelSettings
    answers = "ranked"
    defaults: ClassVar = {"optim": {"lr": 2e-5}}

    def model_spec(self) -> ModelSpec:
        return super().model_spec().changed(heads=(SCORE_HEAD,), language=False)

    def experience(self, episodes: Sequence[Episode]) -> Batch:
        # Heads are read before each trained token, so one more is added to reach the state after the last.
        longer = [
            replace(e, tokens=np.append(e.tokens, e.tokens[-1]), loss_mask=np.append(e.loss_mask, True))
            for e in episodes
        ]
        return super().experience(longer)

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        s, scores = self.settings, batch.row_sum(output["score"] * batch.last)
        chosen, rejected = batch.sides(scores)
        losses = logistic(chosen - rejected, s.label_smoothing) + s.center_weight * (chosen + rejected) ** 2
        return batch.row_mean(losses), standing(batch, scores)
