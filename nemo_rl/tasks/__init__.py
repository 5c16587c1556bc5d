"""The embedded tasks. Their settings are in `conf/task` and `conf/recipe`; their data is made here."""

from pathlib import Path
from typing import Any

import torch

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Architecture
from nemo_rl.rewards.panel import RewardSettings

BUILT_IN = "built-in"  # as `model.path`, the task's own model


class Task:
    """`home` is a folder of the run, for what is costly to make and must be the same on a resume."""

    def train(self, home: Path, model: str, reward: RewardSettings, online: bool, device: torch.device) -> list[Any]:
        """Prompts if the algorithm is online, and otherwise scored samples."""
        raise NotImplementedError

    def eval(self) -> list[Any]:
        raise NotImplementedError

    def architecture(self) -> Architecture:
        raise UserError("this task has no built-in model: set model.path")

    def model(self, home: Path, seed: int, online: bool) -> str:
        raise NotImplementedError
