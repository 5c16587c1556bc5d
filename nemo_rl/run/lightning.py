"""What a run changes in Lightning's trainer. Every use of the trainer's private parts is here."""

from collections.abc import Callable
from typing import Any

from lightning_fabric.plugins.environments import LightningEnvironment
from pytorch_lightning.callbacks import ModelCheckpoint, ModelSummary, ProgressBar, Timer

from nemo_rl.errors import UserError
from nemo_rl.launch.ranks import RankInfo


def take_over(trainer: Any) -> float | None:
    """Remove Lightning's checkpoints, progress bar, timer and signal handlers. Gives the timer's limit in seconds."""
    if trainer.limit_train_batches != 1.0 or isinstance(trainer.limit_train_batches, int):
        raise UserError("limit_train_batches and fast_dev_run are not supported: use max_steps")
    if any(map(_is_configured, trainer.checkpoint_callbacks)):
        raise UserError("ModelCheckpoint cannot save a sharded model: use run.dir, run.save_every and run.best")
    limits = [timer.time_remaining() for timer in trainer.callbacks if isinstance(timer, Timer)]
    replaced = (ModelCheckpoint, ModelSummary, ProgressBar, Timer)
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, replaced)]
    # Its SIGTERM handler starts a collective, which hangs ranks that are in another.
    trainer._signal_connector.register_signal_handlers = lambda: None
    return limits[0] if limits else None


def _is_configured(saver: Any) -> bool:
    """Whether a checkpoint callback is more than the one that Lightning adds by itself."""
    usual = ModelCheckpoint()
    options = ("monitor", "dirpath", "filename", "save_last", "save_top_k", "save_weights_only", "state_key")
    return type(saver) is not ModelCheckpoint or any(getattr(saver, name) != getattr(usual, name) for name in options)


def start_at(trainer: Any, step: int, steps: int, steps_per_epoch: int) -> None:
    """Set the trainer's counters as if `step` of the run's `steps` had just ended."""
    loop, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress.current
    loop.manual_optimization.optim_step_progress.total.completed = loop._batches_that_stepped = step
    epochs.ready = epochs.started = epochs.processed = epochs.completed = step // max(1, steps_per_epoch)
    loop.max_steps = steps


def stop(trainer: Any) -> None:
    """End the loop after this step, whatever minimum the trainer was given."""
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


class KnownRanks(LightningEnvironment):
    """Tells Lightning the ranks, so that it detects no cluster of its own."""

    def __init__(self, rank_info: Callable[[], RankInfo]) -> None:
        super().__init__()
        self._rank_info = rank_info

    def local_rank(self) -> int:
        return self._rank_info().local

    def node_rank(self) -> int:
        return self._rank_info().node

    def teardown(self) -> None:
        """Leaves the launcher's variables for the next trainer."""
