"""The `data.*` settings."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from nemo_rl.settings import Location, Settings, listed


class ColumnSettings(Settings):
    text: str | None = None
    """The name that your file has for the `text` column."""
    prompt: str | None = None
    """The name that your file has for the `prompt` column."""
    completion: str | None = None
    """The name that your file has for the `completion` column."""
    messages: str | None = None
    """The name that your file has for the `messages` column."""
    chosen: str | None = None
    """The name that your file has for the `chosen` column."""
    rejected: str | None = None
    """The name that your file has for the `rejected` column."""
    reward: str | None = None
    """The name that your file has for the `reward` column."""
    label: str | None = None
    """The name that your file has for the `label` column."""


class DataSettings(Settings):
    train: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    """The training data: one or more files, glob patterns, folders or Hub data sets."""
    eval: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    """The evaluation data, in any form that `data.train` takes.

    If there is none, a run with a reward evaluates on up to 64 of its training prompts.
    """
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of the training rows to hold out for evaluation, if there is no `data.eval`."""
    eval_replies: NonNegativeInt | Literal["auto"] | None = "auto"
    """The number of evaluation rows that get a sampled completion, or `null` for all.

    `auto` is 256, or 16 if there is no reward, metric or judge to score them.
    """
    columns: ColumnSettings = ColumnSettings()
    format: Literal["auto", "chat", "raw"] = "auto"
    """Whether plain strings go through the chat template. `auto` is `chat` for an instruct model, else `raw`."""
    system_prompt: str | None = None
    """The system prompt of each row that has none of its own."""
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    """Variables for the chat template, such as `enable_thinking`. A row's own `chat_template_kwargs` override them."""
    end_every_answer: bool = True
    """Whether EOS follows every completion in a dialogue of raw strings. If not, it follows only the last."""
    max_length: PositiveInt | None = None
    """The most tokens in a row, which by default is the model's context. Longer rows are left out and counted."""
    split_documents: bool = True
    """Whether a `text` that is too long, and has no reward or label, is split into rows instead of left out."""
    shorten: bool = False
    """Whether a row that is too long is truncated to fit: a prompt at its start, a document at its end."""
    num_proc: PositiveInt = 1
    """The number of processes that tokenize the data."""
    shuffle: bool = True
    """Whether the rows are shuffled anew in each epoch."""

    @cached_property
    def renames(self) -> dict[str, str]:
        """From our name for a column to the file's."""
        return self.columns.model_dump(exclude_none=True)

    def of_encoding(self) -> Self:
        """Only the settings that decide a row's tokens."""
        others = {"train", "eval", "holdout", "eval_replies", "max_length", "num_proc", "shuffle"}
        return self.parse(self.model_dump(exclude=others))
