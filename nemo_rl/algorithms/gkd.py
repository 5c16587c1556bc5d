"""Generalised knowledge distillation (Agarwal et al. 2023, arXiv:2306.13649).

    m    = beta teacher + (1 - beta) student
    loss = beta KL(teacher, m) + (1 - beta) KL(student, m), over the whole vocabulary at each token of a completion

At beta 0 it is KL(teacher, student), and at 1 KL(student, teacher). A step trains on the student's
own completions with the probability `student_share`, and otherwise on the data's.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.settings import GKDSettings
from nemo_rl.data.rows import Reader, Row
from nemo_rl.errors import UserError
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.models.spec import ModelSpec, Teacher
from nemo_rl.types.batch import Batch
from nemo_rl.types.context import CHOICE_STREAM
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Output


class GKD(Algorithm):
    Settings = GKDSettings
    settings: GKDSettings
    answers = "plain"
    defaults: ClassVar = {"optim": {"lr": 2e-5}}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.teacher = teacher = PretrainedModel(self.settings.teacher, key="algorithm.teacher")
        if self.pretrained.tokenizer.get_vocab().items() - teacher.tokenizer.get_vocab().items():
            raise UserError(f"algorithm.teacher={teacher.path} must have the same tokenizer as the student")
        if teacher.classifier or teacher.architecture.vocabulary < self.pretrained.architecture.vocabulary:
            raise UserError(f"algorithm.teacher={teacher.path} must have a logit for each of the student's tokens")

    def model_spec(self) -> ModelSpec:
        return (
            super().model_spec().changed(teacher=Teacher(self.teacher, self.settings.beta, self.settings.temperature))
        )

    @property
    def context_length(self) -> int:
        return min(super().context_length, self.teacher.architecture.context)

    @property
    def samples(self) -> bool:
        return self.settings.student_share > 0

    def reader(self) -> Reader:
        return replace(super().reader(), answers=self.answers if self.settings.student_share < 1 else None)

    def identity(self) -> dict[str, Any]:
        return {key: value for key, value in super().identity().items() if key != "algorithm.teacher"}

    def contents(self) -> dict[str, Any]:
        return {"algorithm.teacher": self.teacher.fingerprint(self.run.ranks.map)}

    def collect(self, rows: Sequence[Row]) -> list[Episode]:
        own = np.random.default_rng([self.run.seed, CHOICE_STREAM, self.step]).random() < self.settings.student_share
        self.metrics["train/student_replies"] = float(own)
        if not own:
            return super().collect(rows)
        rollouts = self.rollouts.unscored(self.step, rows, self.generation)
        self.metrics |= {f"rollout/{name}": value for name, value in rollouts.statistics().items()}
        self.metrics["rollout/decode_steps"] = self.rollouts.decode_steps
        return [episode for (episode,) in rollouts.episodes([None] * len(rows))]

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        return batch.token_mean(output["divergence"]), {}
