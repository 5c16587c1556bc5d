"""The settings of the devices and of their layout."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.errors import UserError
from nemo_rl.launch.devices import DEVICES
from nemo_rl.models.layout import Layout
from nemo_rl.settings import Settings


class ParallelSettings(Settings):
    tensor: PositiveInt = 1
    """Tensor parallelism: the number of ranks that each layer's matrices are split over."""
    pipeline: PositiveInt = 1
    """Pipeline parallelism: the number of stages. The layers need not divide evenly."""
    sequence: bool = False
    """Sequence parallelism: the tensor-parallel ranks also split the activations between layers, which saves memory."""
    context: PositiveInt = 1
    """Context parallelism: the number of ranks that each row's tokens are split over in training."""
    expert: PositiveInt = 1
    """Expert parallelism: the number of data and context ranks that the experts of a layer are split over."""
    virtual_pipeline: PositiveInt = 1
    """The chunks of layers on each pipeline stage. More than 1 interleaves them, and shrinks the bubble."""

    @property
    def layout(self) -> Layout:
        return Layout(**self.model_dump(include=set(ParallelSettings.model_fields)))

    @property
    def is_open(self) -> bool:
        """Whether no layout was given, so that a run chooses one."""
        return not self.model_fields_set - {"sequence", "auto"}

    def check(self, devices: int, nodes: int) -> None:
        if self.virtual_pipeline > 1 and self.pipeline == 1:
            raise UserError(f"parallel.virtual_pipeline={self.virtual_pipeline} needs a parallel.pipeline of 2 or more")
        for name, size in (("context", self.context), ("expert", self.expert)):
            if devices * nodes % (needed := self.tensor * self.pipeline * size):
                on_nodes, more = f" on each of {nodes} nodes" * (nodes > 1), f" x parallel.{name}={size}" * (size > 1)
                raise UserError(
                    f"parallel.tensor={self.tensor} x parallel.pipeline={self.pipeline}{more} needs a multiple of "
                    f"{needed} devices, but trainer.devices={devices}{on_nodes}. Set trainer.devices, or choose "
                    "another layout."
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
    """The kind of device: `cpu`, `gpu`, or the experimental `hpu`. `auto` takes a GPU if there is one."""
    devices: Annotated[PositiveInt | None, _unless(("auto", -1))] = None
    """The number of ranks on each node. By default it is the launcher's tasks, or else every GPU, or else 1."""
    num_nodes: PositiveInt | None = None
    """The number of nodes. By default it is the launcher's, or else 1."""
    precision: Literal["bf16-mixed", "32-true"] | None = None
    """The precision of the model: `bf16-mixed`, the default on a GPU, or `32-true`. Master weights are always fp32."""
    max_steps: Annotated[NonNegativeInt | None, _unless((-1,))] = None
    """The number of steps to train for. With neither this nor `trainer.max_epochs`, a run is one epoch."""
    max_epochs: Annotated[PositiveInt | None, _unless((-1,))] = None
    """The number of passes over the data. If `trainer.max_steps` is set too, the sooner ends the run."""
    max_time: Annotated[str, AfterValidator(_duration)] | None = None
    """The time limit of each launch, as `DD:HH:MM:SS`. The run then saves, and exits with code 75."""

    @property
    def duration(self) -> dict[str, Any]:
        """In Lightning's form. With no limit, a run is one epoch."""
        steps = -1 if self.max_steps is None else self.max_steps
        return {"max_steps": steps, "max_epochs": self.max_epochs or (1 if steps < 0 else -1)}


def _device(name: str) -> str:
    if name.lower() not in DEVICES:
        raise ValueError(f"use one of {', '.join(DEVICES)}, or give plan.gib")
    return name.lower()


class PlanSettings(Settings):
    device: Annotated[str, AfterValidator(_device)] | None = None
    """The GPU that `nemo-rl plan` plans for: `a10`, `l4`, `a100-40`, `l40s`, `a100-80`, `h100`, `h200` or `b200`."""
    gib: PositiveFloat | None = None
    """The memory in GiB of the GPU to plan for, if `plan.device` does not list it.

    With neither setting, the plan is for this machine.
    """
