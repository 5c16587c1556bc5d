"""The `data.*` settings."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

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
    """With no `data.eval`, the fraction of rows to evaluate on and not train on."""
    eval_replies: NonNegativeInt | Literal["auto"] | None = "auto"
    """How many evaluation rows get a completion; `null` for all. `auto` is 256, or 16 if nothing scores them."""
    columns: ColumnSettings = ColumnSettings()
    format: Literal["auto", "chat", "raw"] = "auto"
    """Whether plain strings go through the chat template. `auto` is `chat` for an instruct model, else `raw`."""
    system_prompt: str | None = None
    """The system prompt of each row that has none of its own."""
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    """Variables for the chat template, such as `enable_thinking`. A row's own `chat_template_kwargs` come first."""
    end_every_answer: bool = True
    """Whether EOS follows every answer in a dialogue of raw strings. If not, it follows only the last."""
    max_length: PositiveInt | None = None
    """Tokens of a row. At most, and by default, the model's positions. Longer rows are left out and counted."""
    split_documents: bool = True
    """Whether a longer `text` with no reward or label is split into rows. If not, it is left out."""
    shorten: bool = False
    """Keeps a longer row if cutting the start of its prompt, or the end of a document, makes it fit."""
    num_proc: PositiveInt = 1
    """Processes that tokenize."""
    shuffle: bool = True
    """A new order in each epoch."""

    @cached_property
    def renames(self) -> dict[str, str]:
        """From our name for a column to the file's."""
        return self.columns.model_dump(exclude_none=True)

    def of_encoding(self) -> Self:
        """Only the settings that decide a row's tokens."""
        others = {"train", "eval", "holdout", "eval_replies", "max_length", "num_proc", "shuffle"}
        return self.parse(self.model_dump(exclude=others))
