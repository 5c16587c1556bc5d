"""The checkpoint format. docs/checkpoints.md describes it; reading one runs no code from it."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl import storage
from nemo_rl.errors import SharedError, UserError
from nemo_rl.models.pretrained import PretrainedModel, with_q_head
from nemo_rl.models.settings import ModelSettings
from nemo_rl.models.tensors import TensorFiles

FORMAT = 2
STATE_FILE = "state.json"
INDEX_FILE = "index.json"  # the keys of each file, so that a rank opens only those that it needs
MODEL_FOLDER = "model"  # the base model's config and tokenizer
WEIGHTS = "policy/weight/"


class DamagedCheckpoint(UserError):
    """A file of it is missing, or is not what was written."""


def saved_steps(folder: Path) -> list[int]:
    names = [re.fullmatch(r"step_(\d+)", path.name) for path in folder.glob("step_*")]
    return sorted(int(match[1]) for match in names if match)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.state: dict[str, Any] = json.loads((folder / STATE_FILE).read_bytes())
            version = self.state["format"]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(error) from error
        except OSError as error:
            raise UserError(f"cannot read {folder / STATE_FILE}: {error.strerror}") from error
        if version not in range(1, FORMAT + 1):
            raise UserError(
                f"{folder} has checkpoint format {version}, and this release reads up to {FORMAT}. "
                "Upgrade nemo-rl-trainer."
            )
        self.step: int = self.state["step"]
        self.head_settings = with_q_head(self.state["head_settings"])
        if version == 1:  # it measured no KL of steering, and did not watch its rewards for a signal
            self.state["algorithm"] |= {"had_signal": True} | (
                {"kl_curve": {}} if "q_head" in self.head_settings else {}
            )

    @cached_property
    def tensors(self) -> TensorFiles:
        try:
            index = (
                json.loads((self.folder / INDEX_FILE).read_bytes())
                if INDEX_FILE in self.state.get("checksums", ())
                else None
            )
            return TensorFiles((self.folder / Path(name).name for name in self.state["files"]), index=index)
        except (UserError, OSError, ValueError, KeyError) as error:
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

    def verify(self, spread: Callable[..., Iterable[bool]] = map) -> None:
        """Read every file against its checksum. `spread` may share that among ranks. Format 1 has no checksums."""
        checksums = self.state.get("checksums", {})

        def is_whole(name: str) -> bool:
            inside = re.fullmatch(rf"({MODEL_FOLDER}/([\w-]+/)?)?\w[\w.-]*", name)
            return bool(inside) and (path := self.folder / name).is_file() and storage.checksum(path) == checksums[name]

        for name, whole in zip(checksums, spread(is_whole, list(checksums)), strict=True):
            if not whole:
                raise self._damaged(f"{name} is missing or damaged: it does not match its checksum")
        if not checksums and not self.tensors.shapes:
            raise self._damaged("it has no tensors")

    @cached_property
    def model(self) -> ModelSettings:
        if "{{" not in (self.state["model"].get("chat_template") or "{{"):  # it would be read as a file's name
            raise self._damaged("its chat template is not a template")
        return ModelSettings.parse(self.state["model"])

    def check_base(self, pretrained: PretrainedModel, spread: storage.Spread | None = None) -> None:
        try:
            same = pretrained.fingerprint(spread) == self.state["run"]["identity"]["model.path"]
        except OSError:
            same = False
        if not same:
            raise SharedError(
                f"{pretrained.path} is not the base model of {self.folder}, or has changed since. "
                "The checkpoint is whole: name the model that the run began with in model.path."
            )

    def _damaged(self, cause: object) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"{self.folder} is not a whole checkpoint ({cause})")
