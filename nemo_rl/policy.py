"""The contract between an algorithm and the engine.

Every rank calls each method with the same arguments and gets the same result, so an algorithm is
written as if the whole batch sat on one device.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.settings import ModelSettings
from nemo_rl.models.source import Source
from nemo_rl.settings import Fraction, Settings

Item = TypeVar("Item")
Result = TypeVar("Result")
_Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Settings):
    lr: NonNegativeFloat = 5e-5
    """The peak learning rate. Each algorithm has its own default, which is ten times higher with LoRA."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """`cosine`, `linear` or `constant`."""
    warmup_steps: NonNegativeInt = 0
    """Of a linear rise from zero."""
    final_ratio: Fraction = 0.1
    """The share of the rate that the schedule decays to."""
    weight_decay: NonNegativeFloat = 0.0
    """On matrices only."""
    clip: NonNegativeFloat | None = 1.0
    """The largest gradient norm; 0 or `null` for none."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    """AdamW's."""
    eps: PositiveFloat = 1e-8
    """AdamW's."""

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of `step`, counted from 1, in a run of `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / max(1, steps - self.warmup_steps)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[self.schedule]
        return self.lr * (self.final_ratio + (1 - self.final_ratio) * left)


@dataclass(frozen=True)
class Head:
    """A two-layer network on the final hidden state, whose output starts at zero.

    It gives one number for each state. With no `width` it is instead the linear score of a sequence classifier.
    """

    name: str
    width: int | None
    vocabulary: bool = False  # it has an output for each token
    target: bool = False  # it has an fp32 copy, `<name>_target`, that moves only in `Policy.move_targets`
    tied: bool = False  # it adds the dot product of the token's output embedding with a linear map of its input
    scaled: bool = False  # it reads each feature divided by the size that `Policy.measure_head_inputs` found
    logprobs: bool = False  # the log-softmax of its values over all tokens is wanted too


SCORE_HEAD = Head("score", None)


@dataclass(frozen=True)
class Teacher:
    """A model to compare with, by the generalised Jensen-Shannon divergence: KL(teacher, student) at `beta` 0."""

    source: Source
    beta: float
    temperature: float = 1.0


@dataclass(frozen=True)
class Blueprint:
    """What an algorithm asks the engine to build."""

    source: Source
    model: ModelSettings
    optim: OptimSettings
    heads: tuple[Head, ...] = ()
    language: bool = True  # false for a critic, which needs no log-probs
    trained: bool = True  # false where it is only evaluated, and needs no gradients or optimizer state
    reference: bool = False
    entropy: bool = False
    temperature: float = 1.0
    teacher: Teacher | None = None
    vocabulary: int | None = None  # keeps only the first tokens, so that a teacher's line up with its student's

    @classmethod
    def frozen(cls, source: Source, **options: Any) -> Self:
        """A forward-only policy."""
        return cls(source, ModelSettings(path=source.path), OptimSettings(), trained=False, **options)

    def changed(self, **changes: Any) -> Self:
        return replace(self, **changes)

    @property
    def architecture(self) -> Architecture:
        return replace(self.source.architecture, vocabulary=self.vocabulary or self.source.architecture.vocabulary)

    def check(self, tensor: int, pipeline: int) -> None:
        if self.language and self.source.classifier:
            raise UserError(f"{self.source.label} is a classifier. It serves as reward.model, or for algorithm=reward.")
        self.architecture.check_layout(tensor, pipeline)
        if self.teacher:
            self.teacher.source.architecture.check_layout(tensor, pipeline, "the teacher")
        for head in self.heads:
            if head.width and head.width % tensor:
                raise UserError(f"parallel.tensor={tensor} does not divide algorithm.head_width={head.width}")

    def usual_max_tokens(self, device: str) -> int:
        """Enough to keep a GPU busy. A CPU needs far fewer, so there it is what takes about 256 MiB."""
        a, products = self.architecture, 1 + sum(head.logprobs for head in self.heads) + bool(self.teacher)
        on_cpu = min(2048, max(384, (256 << 20) // (4 * (products * a.vocabulary + 20 * a.layers * a.hidden))))
        return on_cpu if device == "cpu" else 8192

    @property
    def teacher_blueprint(self) -> "Blueprint | None":
        if self.teacher is None:
            return None
        plan = self.frozen(self.teacher.source, vocabulary=self.architecture.vocabulary)
        return replace(plan, model=plan.model.model_copy(update={"attention": self.model.attention}))


class Output(dict[str, Tensor]):
    """Numbers for each chosen token, all [B, A] in fp32 with zeros for padding.

    `logprobs`; `entropy` if asked for; each head under its name, a vocabulary or tied head being read
    at the chosen token; and `<name>_logprobs` for a head that asks for them.
    With a teacher, a loss gets `divergence` in the place of `logprobs`.
    """


Loss = Callable[[Batch, Output], tuple[Tensor, dict[str, Tensor]]]
"""Gives a micro-batch's shares of the loss and of any metrics."""


class FinalStates(NamedTuple):
    """N final hidden states, and the layers that can be applied to them."""

    hidden: Tensor  # [N, H]
    logits: Callable[[Tensor], Tensor]  # the output layer, from [N, H] to [N, V] in fp32
    head: Callable[[str], Tensor]  # by name: [N, 1], a vocabulary head's [N, V], or a tied head's direction [N, H]


Steer = Callable[[FinalStates], Tensor]
"""Gives the logits to draw from."""


@dataclass(frozen=True)
class Sampling:
    """How to draw replies. Reply i has its own random stream, keyed by `key` and i."""

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    eos: frozenset[int] = frozenset()
    stop: Callable[[list[int]], bool] | None = None  # whether a reply's newest token ends it
    max_cache_tokens: int | None = None
    key: tuple[int, ...] = field(default=(0,))


@dataclass(frozen=True)
class Reply:
    tokens: np.ndarray
    logprobs: np.ndarray  # the sampler's own, at the temperature and before top-k and top-p
    finish: Literal["eos", "stop", "length"]


class Policy(Protocol):
    workers: int  # how many items `map` runs at once

    def generate(self, prompts: Sequence[np.ndarray], sampling: Sampling, steer: Steer | None = None) -> list[Reply]:
        """One reply for each prompt. Equal prompts are read once."""

    def score(self, parts: Sequence[Batch], reference: bool = False) -> Output:
        """The output for the episodes of all parts, in order; with `reference`, the starting model's."""

    def update(self, batch: Batch, loss: Loss, lr: float, head_lr: float | None = None) -> dict[str, float]:
        """One optimizer step, skipped if `loss` or `grad_norm` in the metrics that it returns is not finite."""

    def evaluate(self, batch: Batch, loss: Loss) -> dict[str, float]:
        """The loss and its metrics, with no update."""

    def average(self, batch: Batch, function: Callable[[FinalStates], Tensor], every: int) -> np.ndarray:
        """The mean of a function from N states to [N, K], over one in `every` state of each episode."""

    def measure_head_inputs(self, batch: Batch) -> None:
        """Fix the statistics by which scaled and tied heads normalize hidden states and output embeddings."""

    def largest_weight(self) -> float:
        """The largest size among the trained weights, or NaN if one is."""

    def move_targets(self, rate: float) -> None:
        """Move each target head towards its trained head by this share of the distance."""

    def reusing(self) -> AbstractContextManager[None]:
        """While open, batches of the same episodes are packed once and run the frozen layers once."""

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Run each item on one rank, and give every rank all results. A `UserError` on one is raised on all."""
