"""What an algorithm asks the engine to build: a pretrained model, its heads, and what it must compute."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.layout import Layout
from nemo_rl.models.optim import OptimSettings
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.models.settings import ModelSettings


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

    pretrained: PretrainedModel
    beta: float
    temperature: float = 1.0


@dataclass(frozen=True)
class MemoryChoice:
    """The settings that trade speed for memory, and change results only by rounding."""

    max_tokens: int
    recomputed_layers: int = 0  # of each stage
    offload_reference: bool = False

    def __str__(self) -> str:
        offload = " model.offload_reference=true" * self.offload_reference
        return f"batch.max_tokens={self.max_tokens} model.recompute={self.recomputed_layers}{offload}"


@dataclass(frozen=True)
class ModelSpec:
    pretrained: PretrainedModel
    model: ModelSettings
    optim: OptimSettings
    heads: tuple[Head, ...] = ()
    language: bool = True  # false for a critic, which needs no log-probs
    trained: bool = True  # false where it is only evaluated, and needs no gradients or optimizer state
    reference: bool = False
    entropy: bool = False
    temperature: float = 1.0
    online: bool = False  # it learns from its own rollouts
    teacher: Teacher | None = None
    vocabulary: int | None = None  # keeps only the first tokens, so that a teacher's line up with its student's

    @classmethod
    def frozen(cls, pretrained: PretrainedModel, **options: Any) -> Self:
        """A forward-only policy."""
        return cls(pretrained, ModelSettings(path=pretrained.path), OptimSettings(), trained=False, **options)

    def changed(self, **changes: Any) -> Self:
        return replace(self, **changes)

    @property
    def trains_router(self) -> bool:
        return not self.online if self.model.train_router == "auto" else bool(self.model.train_router)

    @cached_property
    def architecture(self) -> Architecture:
        return replace(
            self.pretrained.architecture, vocabulary=self.vocabulary or self.pretrained.architecture.vocabulary
        )

    def check(self, layout: Layout) -> None:
        if self.language and self.pretrained.classifier:
            raise UserError(
                f"{self.pretrained.label} is a classifier. It serves as reward.model, or for algorithm=reward."
            )
        self.architecture.check_layout(layout)
        if self.teacher:
            self.teacher.pretrained.architecture.check_layout(layout, "the teacher")
        for head in self.heads:
            if head.width and head.width % layout.tensor:
                raise UserError(f"parallel.tensor={layout.tensor} does not divide algorithm.head_width={head.width}")

    def fastest_choice(self, device_type: str, max_tokens: int | None) -> MemoryChoice:
        """The settings as they were given, with any that were left open at their fastest.

        8,192 tokens keep a GPU busy. A CPU needs far fewer, so there it is what takes about 256 MiB.
        """
        a, lm_heads = self.architecture, 1 + sum(head.logprobs for head in self.heads) + bool(self.teacher)
        on_cpu = min(2048, max(384, (256 << 20) // (4 * (lm_heads * a.vocabulary + 20 * a.layers * a.hidden))))
        given = self.model.recompute
        recomputed = 0 if given == "auto" else a.layers if given is True else int(given)
        usual = on_cpu if device_type == "cpu" else 8192
        return MemoryChoice(max_tokens or usual, recomputed, self.model.offload_reference is True)

    @property
    def teacher_spec(self) -> "ModelSpec | None":
        if self.teacher is None:
            return None
        spec = self.frozen(self.teacher.pretrained, vocabulary=self.architecture.vocabulary)
        return replace(spec, model=spec.model.model_copy(update={"attention": self.model.attention}))
