"""The `parallel.*`, `data.*`, `batch.*` and `run.*` settings."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.errors import UserError
from nemo_rl.settings import Location, Settings, listed


class ParallelSettings(Settings):
    tensor: PositiveInt = 1
    pipeline: PositiveInt = 1
    sequence: bool = False

    def check(self, devices: int, nodes: int) -> None:
        size = self.tensor * self.pipeline
        if devices * nodes % size:
            on_nodes = f" on each of {nodes} nodes" if nodes > 1 else ""
            raise UserError(
                f"parallel.tensor={self.tensor} x parallel.pipeline={self.pipeline} needs a multiple of {size} "
                f"devices, but trainer.devices={devices}{on_nodes}. Set trainer.devices, or choose another layout."
            )


class ColumnSettings(Settings):
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    reward: str | None = None


class DataSettings(Settings):
    train: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    eval: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    columns: ColumnSettings = ColumnSettings()
    max_length: PositiveInt | None = None
    num_proc: PositiveInt = 1
    shuffle: bool = True


class BatchSettings(Settings):
    size: PositiveInt = 32
    max_tokens: PositiveInt | None = None


class RunSettings(Settings):
    dir: Location | None = None
    seed: NonNegativeInt = 0
    eval_every: NonNegativeInt | None = 100
    save_every: NonNegativeInt | None = 500
    save_minutes: PositiveFloat | None = 30
    keep: PositiveInt = 2
    best: str | None = None
    best_mode: Literal["max", "min"] = "max"
