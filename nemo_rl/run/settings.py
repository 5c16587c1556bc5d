"""The settings of the batches and of the run."""

import datetime
import re
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.settings import Location, Settings


class BatchSettings(Settings):
    size: PositiveInt = 32
    """Data rows a step, over all ranks. A pair is one row. An epoch's last step may have fewer."""
    max_tokens: PositiveInt | None = None
    """The most tokens in a micro-batch; a longer row runs alone. By default what fits, up to 8,192 on a GPU."""


class CompletionSettings(Settings):
    every: NonNegativeInt | None = None
    """Steps between tables of completions. By default `run.eval_every`."""
    rows: NonNegativeInt = 8
    """Shown on the console and in the logger. The file has all."""


class RunSettings(Settings):
    dir: Location | None = None
    """The same command with the same folder resumes. By default `runs/ALGORITHM-DATE-TIME`."""
    seed: NonNegativeInt = 0
    """Of the data's order, the samples, and new heads and adapters."""
    date: datetime.date | None = None
    """The date that chat templates print as today's, such as `2025-07-26`. By default the day that the run began."""
    eval_every: NonNegativeInt | None = 100
    """Steps. There is also an evaluation before the first step and after the last."""
    save_every: NonNegativeInt | None = 500
    """Steps. There is also a checkpoint after the last."""
    save_minutes: PositiveFloat | None = 30
    """Saves when this long has passed since the last checkpoint."""
    keep: PositiveInt = 2
    """Newest checkpoints to keep."""
    best: str | None = None
    """A metric, such as `eval/reward`. Its best step is saved and kept too."""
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
