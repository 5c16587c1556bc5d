"""The `data.*` settings."""

from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from nemo_rl.settings import Location, Settings, listed


class ColumnSettings(Settings):
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    reward: str | None = None
    label: str | None = None


class DataSettings(Settings):
    train: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    eval: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    eval_replies: NonNegativeInt | None = None
    columns: ColumnSettings = ColumnSettings()
    max_length: PositiveInt | None = None
    shorten: bool = False
    num_proc: PositiveInt = 1
    shuffle: bool = True
