"""The settings of the batches and of the run."""

import datetime
import re
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.settings import Location, Settings


class BatchSettings(Settings):
    size: PositiveInt = 32
    """The number of data rows in a step, over all ranks. A pair is one row. An epoch's last step may have fewer."""
    max_tokens: PositiveInt | None = None
    """The most tokens in one forward pass on a rank.

    A step accumulates gradients over as many of these micro-batches as it needs. By default it is the most that fits,
    up to 8,192.
    """


class CompletionSettings(Settings):
    every: NonNegativeInt | None = None
    """The number of steps between tables of evaluation completions. By default it is `run.eval_every`."""
    rows: NonNegativeInt = 8
    """How many evaluation completions are shown on the console and in the logger. The file has them all."""


class RunSettings(Settings):
    dir: Location | None = None
    """The run folder. The same command with the same folder resumes. By default it is `runs/ALGORITHM-DATE-TIME`."""
    seed: NonNegativeInt = 0
    """The seed of the data's order, of sampling, and of new heads and adapters."""
    date: datetime.date | None = None
    """The date that chat templates print as today's, such as `2025-07-26`. By default the day that the run began."""
    eval_every: NonNegativeInt | None = 100
    """The number of steps between evaluations. There is also one before the first step and one after the last."""
    save_every: NonNegativeInt | None = 500
    """The number of steps between checkpoints. There is also one after the last step."""
    save_minutes: PositiveFloat | None = 30
    """A checkpoint is also saved when this many minutes have passed since the last one."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints are kept."""
    best: str | None = None
    """A metric, such as `eval/reward`. The checkpoint of its best step is saved and kept too."""
    best_mode: Literal["auto", "max", "min"] = "auto"
    """Whether the best value is the `max` or the `min`. `auto` is `min` for a loss, an NLL, a KL or an error."""

    def most_checkpoints(self, steps: int | None) -> int:
        """On the disk at once: those that are kept, the best, and one that is being written."""
        most = self.keep + 1 + bool(self.best)
        return min(most, steps) if steps else most

    @property
    def best_sign(self) -> int:
        words = set(re.split("[/_]", (self.best or "").lower()))
        lower_is_better = words & {"loss", "losses", "nll", "kl", "perplexity", "error", "errors", "failures", "cut"}
        return -1 if self.best_mode == "min" or (self.best_mode == "auto" and lower_is_better) else 1
