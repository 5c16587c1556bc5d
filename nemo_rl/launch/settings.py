"""The settings of the devices and of their layout."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.errors import UserError
from nemo_rl.settings import Settings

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
    """The ranks that each layer is split over. With neither this nor `parallel.pipeline`, a run chooses both."""
    pipeline: PositiveInt = 1
    """Stages, up to the number of layers, which need not divide evenly."""
    sequence: bool = False
    """Sequence parallelism, with `parallel.tensor`."""

    @property
    def is_open(self) -> bool:
        """Whether no layout was given, so that a run chooses one."""
        return not self.model_fields_set & {"tensor", "pipeline"}

    def check(self, devices: int, nodes: int) -> None:
        size = self.tensor * self.pipeline
        if devices * nodes % size:
            on_nodes = f" on each of {nodes} nodes" if nodes > 1 else ""
            raise UserError(
                f"parallel.tensor={self.tensor} x parallel.pipeline={self.pipeline} needs a multiple of {size} "
                f"devices, but trainer.devices={devices}{on_nodes}. Set trainer.devices, or choose another layout."
            )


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
