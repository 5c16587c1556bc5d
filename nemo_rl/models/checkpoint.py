"""The checkpoint format. docs/checkpoints.md describes it; reading one runs no code from it."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.settings import ModelSettings
from nemo_rl.models.source import Source, with_q_head
from nemo_rl.models.tensors import TensorFiles

FORMAT = 2
STATE_FILE = "state.json"
WEIGHTS = "policy/weight/"


def saved_steps(folder: Path) -> list[int]:
    names = [re.fullmatch(r"step_(\d+)", path.name) for path in folder.glob("step_*")]
    return sorted(int(match[1]) for match in names if match)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.state: dict[str, Any] = json.loads((folder / STATE_FILE).read_bytes())
            version = self.state["format"]
        except (OSError, ValueError, KeyError) as error:
            raise self._damaged(error) from error
        if version not in range(1, FORMAT + 1):
            raise UserError(
                f"{folder} has checkpoint format {version}, and this release reads up to {FORMAT}. "
                "Upgrade nemo-rl-trainer."
            )
        self.step: int = self.state["step"]
        self.head_settings = with_q_head(self.state["head_settings"])
        if "q_head" in self.head_settings:
            self.state["algorithm"].setdefault("kl_curve", {})  # format 1 has none

    @cached_property
    def tensors(self) -> TensorFiles:
        try:
            return TensorFiles(self.folder / Path(name).name for name in self.state["files"])
        except UserError as error:
            raise self._damaged(error) from error

    @classmethod
    def find(cls, given: str) -> "Checkpoint":
        """The checkpoint that a user names: its own folder, or a run's folder for the newest."""
        path = Path(given).expanduser()
        if steps := saved_steps(path / "checkpoints"):
            path = path / "checkpoints" / f"step_{steps[-1]}"
        if not (path / STATE_FILE).exists():
            raise UserError(f"checkpoint={given} is neither a checkpoint nor a run that has one")
        return cls(path)

    @cached_property
    def model(self) -> ModelSettings:
        if "{{" not in (self.state["model"].get("chat_template") or "{{"):  # it would be read as a file's name
            raise self._damaged(ValueError("its chat template is not a template"))
        return ModelSettings.parse(self.state["model"])

    def check_base(self, source: Source) -> None:
        if source.fingerprint() != self.state["run"]["identity"]["model.path"]:
            raise UserError(f"{source.path} is not the base model of {self.folder}. Name that one with model.path.")

    def _damaged(self, error: Exception) -> UserError:
        return UserError(
            f"{self.folder} is not a whole checkpoint ({error}). Move it away to resume from the one before."
        )
