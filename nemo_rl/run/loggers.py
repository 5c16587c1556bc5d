"""The loggers that the setting `logger` names. Each continues the same record when a run resumes."""

import os
from importlib.util import find_spec
from typing import Any

from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger

from nemo_rl.errors import UserError, redacted
from nemo_rl.run.folder import RunFolder
from nemo_rl.settings import flatten, nested


def check_logger(name: str) -> None:
    if name == "wandb" and not find_spec("wandb"):
        raise UserError("logger=wandb needs the wandb package: pip install wandb")


def make_loggers(name: str, folder: RunFolder, run_id: str, step: int, settings: dict[str, Any]) -> list[Logger]:
    """`step` is the one that the run goes on from."""
    if name == "tensorboard":
        # Hides what an interrupted job logged after its last checkpoint.
        purge = step + 1 if step else 0
        return [TensorBoardLogger(folder.path, "tensorboard", version="", default_hp_metric=False, purge_step=purge)]
    if name == "wandb":
        config = {key: redacted(x) if isinstance(x, str) else x for key, x in flatten(settings).items()}
        project = os.environ.get("WANDB_PROJECT") or "nemo-rl"
        options = {"resume": "allow", "config": nested(config), "allow_val_change": True}
        return [WandbLogger(folder.path.name, folder.path, id=run_id, project=project, **options)]  # type: ignore[arg-type]
    return []
