"""The checkpoint format. docs/checkpoints.md describes it; reading one runs no code from it."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.tensors import TensorFiles

FORMAT = 1
STATE_FILE = "state.json"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.state: dict[str, Any] = json.loads((folder / STATE_FILE).read_bytes())
            version = self.state["format"]
        except (OSError, ValueError, KeyError) as error:
            raise self._damaged(error) from error
        if version != FORMAT:
            raise UserError(
                f"{folder} has checkpoint format {version}, and this release reads {FORMAT}. Upgrade nemo-rl-trainer."
            )
        self.step: int = self.state["step"]

    @cached_property
    def tensors(self) -> TensorFiles:
        try:
            return TensorFiles(self.folder / Path(name).name for name in self.state["files"])
        except UserError as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> UserError:
        return UserError(
            f"{self.folder} is not a whole checkpoint ({error}). Move it away to resume from the one before."
        )
