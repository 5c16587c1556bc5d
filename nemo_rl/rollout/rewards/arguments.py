"""What a user's function can ask for: the arguments of TRL's, trlx's and verl's reward functions."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.data.messages import Chat
from nemo_rl.data.rows import Row
from nemo_rl.imports import uncollected

# verl's names for a call on one sample, and for a call on many.
VERL_NAMES = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
VERL_COLUMNS = ("data_source", "reward_model", "ground_truth", "extra_info")
_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


class Sample:
    """A completion of a row. If its text is given as a function, only the ranks that read it pay for decoding it."""

    def __init__(
        self,
        row: Row,
        text: str | Callable[[], str],
        ids: Sequence[int] | np.ndarray = (),
        messages: Chat | None = None,
        environment: Any = None,
        owner: int | None = None,
    ) -> None:
        """An episode of several turns has `messages`, and an `owner`: the rank on which it has its `environment`."""
        self.row, self._text, self.ids = row, text, ids
        self.messages, self.environment, self.owner = messages, environment, owner

    @cached_property
    def completion(self) -> str:
        """All that follows the prompt."""
        return self._text() if callable(self._text) else self._text

    @property
    def output(self) -> str:
        """The completion; or of several turns, what the model said in its last."""
        return self.messages[-1]["content"] if self.messages else self.completion

    @property
    def text(self) -> str:
        """The prompt as the model read it, then the completion."""
        return self.row.prompt_text + self.completion

    @property
    def chat(self) -> Chat:
        """The completion as messages."""
        return self.messages or [{"role": "assistant", "content": self.output}]

    @property
    def tokens(self) -> list[int]:
        return np.asarray(self.ids).tolist()

    def __str__(self) -> str:
        return f"the sample with prompt {self.row.prompt!r:.120} and output {self.output!r:.200}"


class TrainingProgress(NamedTuple):
    steps_done: int = 0
    steps: int = 0
    epochs_done: float = 0.0


class Tracked(list[Any]):
    """A list that knows which item a loop over it has reached, so that a fault can name its sample."""

    reached: int | None = None

    def __iter__(self) -> Iterator[Any]:
        for number, item in enumerate(super().__iter__()):
            self.reached = number
            yield item
        self.reached = None


def _completion(sample: Sample) -> Any:
    return sample.chat if sample.messages or isinstance(sample.row.prompt, list) else sample.output


def _ground_truth(sample: Sample) -> Any:
    about = sample.row.extra.get("reward_model")
    return about.get("ground_truth") if isinstance(about, Mapping) else sample.row.extra.get("ground_truth")


type _Getter = Callable[[Sample], Any]
OF_SAMPLES: dict[str, _Getter] = {
    "prompts": lambda sample: sample.row.prompt,
    "outputs": lambda sample: sample.output,
    "completions": _completion,
    "samples": lambda sample: sample.text,
    "completion_ids": lambda sample: sample.tokens,
}
OF_VERL: dict[str, _Getter] = {
    "data_source": lambda sample: sample.row.extra.get("data_source"),
    "solution_str": lambda sample: sample.completion,
    "ground_truth": _ground_truth,
    "extra_info": lambda sample: sample.row.extra.get("extra_info") or {},
}
OF_THE_CALL = ("tokenizer", "trainer_state", "log_metric", "log_extra")


def column(name: str) -> _Getter:
    return lambda sample: sample.row.extra.get(name)


@uncollected()  # the copies may be millions of small objects, none of which is garbage
def values(getter: _Getter, samples: Sequence[Sample]) -> Tracked:
    """The samples of a group share their row, and a function may change what it gets, so each has a copy."""
    return Tracked(copied(getter(sample)) for sample in samples)


def copied(value: Any) -> Any:
    """A value that cannot be copied, such as a client with a lock, is shared.

    Lists and dicts are copied here, since `deepcopy` is slow on thousands of token ids or unit tests.
    """
    if type(value) is list:
        return [x if type(x) in _IMMUTABLE else copied(x) for x in value]
    if type(value) is dict:
        return {key: x if type(x) in _IMMUTABLE else copied(x) for key, x in value.items()}
    try:
        return copy.deepcopy(value)
    except TypeError:
        return value


def trainer_state(progress: TrainingProgress) -> Any:
    from transformers.trainer_callback import TrainerState

    return TrainerState(global_step=progress.steps_done, max_steps=progress.steps, epoch=progress.epochs_done)
