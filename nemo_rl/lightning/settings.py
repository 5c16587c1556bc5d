"""The settings of the devices, the batches and the run."""

import datetime
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.errors import UserError
from nemo_rl.settings import Location, Settings

# About what is usable of each.
DEVICE_GIB = {
    "a10": 22,
    "l4": 22,
    "a100-40": 39.4,
    "l40s": 44.4,
    "a100-80": 79.2,
    "h100": 79.2,
    "h200": 139.7,
    "b200": 178.3,
}


class ParallelSettings(Settings):
    tensor: PositiveInt = 1
    """Ranks that share each layer."""
    pipeline: PositiveInt = 1
    """Stages, up to the number of layers, which need not divide evenly."""
    sequence: bool = False
    """Sequence parallelism, with `parallel.tensor`."""

    def check(self, devices: int, nodes: int) -> None:
        size = self.tensor * self.pipeline
        if devices * nodes % size:
            on_nodes = f" on each of {nodes} nodes" if nodes > 1 else ""
            raise UserError(
                f"parallel.tensor={self.tensor} x parallel.pipeline={self.pipeline} needs a multiple of {size} "
                f"devices, but trainer.devices={devices}{on_nodes}. Set trainer.devices, or choose another layout."
            )


class BatchSettings(Settings):
    size: PositiveInt = 32
    """Data rows a step, over all ranks. A pair is one row. An epoch's last step may have fewer."""
    max_tokens: PositiveInt | None = None
    """Tokens in a micro-batch: 8,192 on a GPU, 384 to 2,048 on a CPU. A longer row runs alone."""


class CompletionSettings(Settings):
    every: NonNegativeInt | None = None
    """Steps between tables of replies. By default `run.eval_every`."""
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


def _duration(text: str) -> str:
    if not re.fullmatch(r"\d+:\d+:\d+:\d+", text):
        raise ValueError("write it as DD:HH:MM:SS")
    return text


def _unless(sentinels: tuple[Any, ...]) -> BeforeValidator:
    """Lightning's ways to say that a setting is left open."""
    return BeforeValidator(lambda value: None if value in sentinels else value)


class TrainerSettings(Settings):
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "hpu"] = "auto"
    """`cpu`, `gpu`, or the experimental `hpu`."""
    devices: Annotated[PositiveInt | None, _unless(("auto", -1))] = None
    """Ranks on each node. By default the launcher's tasks, else every GPU, else 1."""
    num_nodes: PositiveInt | None = None
    """By default the launcher's, else 1."""
    precision: Literal["bf16-mixed", "32-true"] | None = None
    """`bf16-mixed`, the default on a GPU, or `32-true`. Master weights, gradients and logits are always fp32."""
    max_steps: Annotated[NonNegativeInt | None, _unless((-1,))] = None
    """With neither this nor `trainer.max_epochs`, a run is one epoch."""
    max_epochs: Annotated[PositiveInt | None, _unless((-1,))] = None
    """With both limits, the sooner ends the run."""
    max_time: Annotated[str, AfterValidator(_duration)] | None = None
    """`DD:HH:MM:SS` for each launch; then it saves and exits with 75."""

    @property
    def duration(self) -> dict[str, Any]:
        """In Lightning's form. With no limit, a run is one epoch."""
        steps = -1 if self.max_steps is None else self.max_steps
        return {"max_steps": steps, "max_epochs": self.max_epochs or (1 if steps < 0 else -1)}


def _device(name: str) -> str:
    if name.lower() not in DEVICE_GIB:
        raise ValueError(f"use one of {', '.join(DEVICE_GIB)}, or give plan.gib")
    return name.lower()


class PlanSettings(Settings):
    device: Annotated[str, AfterValidator(_device)] | None = None
    """For `nemo-rl plan`: `a10`, `l4`, `a100-40`, `l40s`, `a100-80`, `h100`, `h200` or `b200`."""
    gib: PositiveFloat | None = None
    """The memory of any other device. With neither, the plan is for this machine."""
