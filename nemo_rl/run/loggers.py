"""The loggers that the setting `logger` names. Each continues the same record when a run resumes."""

from importlib.util import find_spec

from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger

from nemo_rl.errors import UserError
from nemo_rl.run.folder import RunFolder


def check_logger(name: str) -> None:
    if name == "wandb" and not find_spec("wandb"):
        raise UserError("logger=wandb needs the wandb package: pip install wandb")


def make_loggers(name: str, folder: RunFolder, run_id: str, step: int) -> list[Logger]:
    """`step` is the one that the run goes on from."""
    if name == "tensorboard":
        # Hides what an interrupted job logged after its last checkpoint.
        purge = step + 1 if step else 0
        return [TensorBoardLogger(folder.path, "tensorboard", version="", default_hp_metric=False, purge_step=purge)]
    if name == "wandb":
        return [WandbLogger(name=folder.path.name, save_dir=folder.path, id=run_id, resume="allow")]
    return []
