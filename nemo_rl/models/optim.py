"""The `optim.*` settings, and the learning rate's schedule."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from nemo_rl.settings import Fraction, Settings

_Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Settings):
    lr: NonNegativeFloat = 5e-5
    """The peak learning rate. Each algorithm has its own default, which is ten times higher with LoRA."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate decays after the warm-up: `cosine`, `linear` or `constant`."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises linearly from zero."""
    warmup_ratio: Fraction = 0.0
    """The warm-up as a fraction of the run's steps, rounded up. Give this or `optim.warmup_steps`."""
    final_ratio: Fraction = 0.1
    """The fraction of the peak learning rate that the schedule decays to."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to matrices, and not to norms or biases."""
    clip: NonNegativeFloat | None = 1.0
    """The norm that gradients are clipped to. 0 or `null` turns clipping off."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    """The decay rates of AdamW's first and second moments."""
    eps: PositiveFloat = 1e-8
    """The term that AdamW adds to its denominator."""

    @model_validator(mode="after")
    def _has_one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give optim.warmup_steps or optim.warmup_ratio, and not both")
        return self

    def learning_rate(self, step: int, steps: int) -> float:
        """The learning rate of `step`, counted from 1, in a run of `steps`."""
        warmup = self.warmup_steps or math.ceil(round(self.warmup_ratio * steps, 6))
        if step <= warmup:
            return self.lr * step / warmup
        done = (step - 1 - warmup) / max(1, steps - warmup)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[self.schedule]
        return self.lr * (self.final_ratio + (1 - self.final_ratio) * left)
