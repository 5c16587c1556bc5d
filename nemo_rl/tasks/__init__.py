"""The embedded tasks. Their settings are in `conf/task` and `conf/tuning`; their data is made here."""

from pathlib import Path
from typing import Any

import torch

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.data.drafts import Answers
from nemo_rl.errors import UserError

BUILT_IN = "built-in"  # as `model.path` or `algorithm.teacher`, the task's own model


class Task:
    """`home` is a folder of the run, for what is costly to make and must be the same on a resume."""

    def sample(self, answers: Answers | None) -> list[Any] | None:
        """Training rows with such answers, or prompts alone. None if they take a model to make."""
        raise NotImplementedError

    def generate(self, home: Path, algorithm: Algorithm, device: torch.device) -> list[Any]:
        """The rows that `sample` cannot give."""
        raise NotImplementedError

    def eval(self) -> list[Any]:
        raise NotImplementedError

    def model(self, home: Path, seed: int, role: str, weights: bool) -> str:
        """The folder of a `learner`, which starts from nothing, an `improver` or a `teacher`."""
        raise UserError("this task has no built-in model: set model.path")
