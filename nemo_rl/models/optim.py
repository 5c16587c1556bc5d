"""The `optim.*` settings, and the learning rate's schedule."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from nemo_rl.settings import Fraction, Settings

_Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Settings):
    lr: NonNegativeFloat = 5e-5
    """The peak learning rate. Each algorithm has its own default, which is ten times higher with LoRA."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """`cosine`, `linear` or `constant`."""
    warmup_steps: NonNegativeInt = 0
    """Of a linear rise from zero."""
    final_ratio: Fraction = 0.1
    """The fraction of the peak learning rate that the schedule decays to."""
    weight_decay: NonNegativeFloat = 0.0
    """On matrices only."""
    clip: NonNegativeFloat | None = 1.0
    """The largest gradient norm; 0 or `null` for none."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    """AdamW's."""
    eps: PositiveFloat = 1e-8
    """AdamW's."""

    def learning_rate(self, step: int, steps: int) -> float:
        """The learning rate of `step`, counted from 1, in a run of `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / max(1, steps - self.warmup_steps)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[self.schedule]
        return self.lr * (self.final_ratio + (1 - self.final_ratio) * left)
