"""The `data.*` settings."""

from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from nemo_rl.settings import Location, Settings, listed


class ColumnSettings(Settings):
    text: str | None = None
    """The file's own name for this column."""
    prompt: str | None = None
    """The file's own name for this column."""
    completion: str | None = None
    """The file's own name for this column."""
    messages: str | None = None
    """The file's own name for this column."""
    chosen: str | None = None
    """The file's own name for this column."""
    rejected: str | None = None
    """The file's own name for this column."""
    reward: str | None = None
    """The file's own name for this column."""
    label: str | None = None
    """The file's own name for this column."""


class DataSettings(Settings):
    train: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    """Files, patterns, folders or Hub data sets."""
    eval: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    """The same. If it has no prompts, a reward or judge gets the task's, or else up to 64 from training."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """With no `data.eval`, the share of rows to evaluate on and not train on."""
    eval_replies: NonNegativeInt | None = None
    """Only the first so many evaluation rows get a reply. By default all do."""
    columns: ColumnSettings = ColumnSettings()
    max_length: PositiveInt | None = None
    """Tokens of a row. At most, and by default, the model's positions. Longer rows are left out and counted."""
    shorten: bool = False
    """Keeps a longer row if cutting the start of its prompt, or the end of a document, makes it fit."""
    num_proc: PositiveInt = 1
    """Processes that tokenize."""
    shuffle: bool = True
    """A new order in each epoch."""
