"""All of a run's rewards, weighted and summed, with the work spread over the ranks.

Each group of completions has one owner rank, which alone decodes its text and calls the reward functions on it.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, PositiveFloat, model_validator

from nemo_rl.rollout.agent.toolbox import Toolbox
from nemo_rl.rollout.rewards.arguments import Sample, TrainingProgress
from nemo_rl.rollout.rewards.classifier import Classifier
from nemo_rl.rollout.rewards.deadline import leaving_no_process
from nemo_rl.rollout.rewards.function import EXTRA, Call, Function, Scores
from nemo_rl.settings import Location, NamedFunction, Settings, listed
from nemo_rl.types.context import RunContext
from nemo_rl.types.ranks import Ranks, owned_ranges


class RewardSettings(Settings):
    fn: Annotated[tuple[NamedFunction, ...], BeforeValidator(listed)] = ()
    """The reward function, as `file.py:name` or `module:name`, or a list of them."""
    model: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    """A sequence classifier that scores completions, as a Hub id or a folder, or a list of them."""
    weights: Annotated[tuple[float, ...], BeforeValidator(listed)] = ()
    """The weight of each reward function, and then of each reward model, in their sum. By default all are 1."""
    label: str | None = None
    """The label of a reward model whose probability is the score. By default it is the second of two."""
    metric_fn: NamedFunction | None = None
    """A function, as `file.py:name`, whose results are logged at evaluations and never trained on."""
    timeout: PositiveFloat = 600
    """The seconds that one call of a reward function may take before the run stops."""

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.fn) + len(self.model):
            raise ValueError("reward.weights needs one number for each function, and then for each model")
        return self


class Scored(NamedTuple):
    rewards: Scores  # of each sample: the weighted sum of its parts that are not None, if there are any
    parts: dict[str, list[Any]]

    @property
    def scores(self) -> dict[str, Scores]:
        return {name: values for name, values in self.parts.items() if not name.startswith(EXTRA)}

    @property
    def columns(self) -> dict[str, list[Any]]:
        """What reward functions logged for tables."""
        return {name.removeprefix(EXTRA): values for name, values in self.parts.items() if name.startswith(EXTRA)}

    def metrics(self) -> dict[str, float]:
        unscored = {"unscored": float(self.rewards.count(None))} if self.parts else {}
        return means({"reward": self.rewards}) | means(self.scores, "reward/") | unscored

    def first(self, count: int) -> "Scored":
        return Scored(self.rewards[:count], {name: values[:count] for name, values in self.parts.items()})

    def followed_by(self, other: "Scored") -> "Scored":
        parts = {
            name: [x for own in (self, other) for x in own.parts.get(name, [None] * len(own.rewards))]
            for name in self.parts | other.parts
        }
        return Scored(self.rewards + other.rewards, parts)


class RewardManager:
    def __init__(self, settings: RewardSettings, toolbox: Toolbox | None = None) -> None:
        """An environment's own reward comes last, with the weight 1."""
        own = toolbox and toolbox.reward_function
        self._has_environments = bool(toolbox and toolbox.factory)
        self._functions = [Function.named(fn, "reward.fn", settings.timeout, "reward") for fn in settings.fn]
        self.classifiers = [Classifier(path, settings.label) for path in settings.model]
        self._scorers: list[Function | Classifier] = [*self._functions, *self.classifiers]
        if own:
            self._functions.append(Function(own, settings.timeout))
            self._scorers.append(self._functions[-1])
        metric = settings.metric_fn
        self._metrics = Function.named(metric, "reward.metric_fn", settings.timeout, "metric") if metric else None
        names = [scorer.name for scorer in self._scorers]
        for number, scorer in enumerate(self._scorers, 1):
            scorer.name += f"_{number}" if names.count(scorer.name) > 1 else ""
        weights = [*settings.weights, *[1.0] * (len(names) - len(settings.weights))]
        self.weights = {scorer.name: weight for scorer, weight in zip(self._scorers, weights, strict=True)}

    def __bool__(self) -> bool:
        return bool(self._scorers or self._metrics)

    @property
    def arguments(self) -> set[str]:
        """The names that the functions take, with `**` if one takes any."""
        functions = [*self._functions, *filter(None, [self._metrics])]
        names = {name for function in functions for name in function.arguments}
        return names | ({"**"} if self._has_environments else set())  # `reset` gets every column

    def load(self, run: RunContext) -> None:
        for classifier in self.classifiers:
            classifier.load(run)

    def check(self, columns: Collection[str], training: bool) -> None:
        """Refuse a function that needs what rows with these columns lack. Training does not call the metric's."""
        for function in self._functions:
            function.check(columns, ["environments"] * self._has_environments)
        if self._metrics and not training:
            self._metrics.check(columns)

    def score(
        self,
        ranks: Ranks,
        samples: Sequence[Sample],
        tokenizer: Any,
        group_size: int = 1,
        progress: TrainingProgress = TrainingProgress(),  # noqa: B008
    ) -> Scored:
        def score_owned(numbers: Sequence[int]) -> dict[str, list[Any]]:
            if not (own := [samples[number] for number in numbers]):
                return {}
            with leaving_no_process(), ExitStack() as stack:
                calls = {}
                for function in sorted(self._functions, key=lambda x: not x.is_async):  # which then run meanwhile
                    more = {"environments": [sample.environment for sample in own]} if self._has_environments else {}
                    calls[function] = Call(function, own, tokenizer, progress, **more)
                    stack.callback(calls[function].cancel)
                return {name: x for function in self._functions for name, x in calls[function].scores().items()}

        owned: Sequence[Sequence[int]] = owned_ranges(len(samples), ranks.size, group_size)
        if self._has_environments:
            owners = np.array([sample.owner for sample in samples])
            owned = [np.flatnonzero(owners == rank).tolist() for rank in range(ranks.size)]
        parts: dict[str, list[Any]] = {}
        for numbers, found in zip(owned, ranks.map(score_owned, owned) if self._functions else [], strict=False):
            for name, values in found.items():
                column = parts[name] = parts.get(name) or [None] * len(samples)
                for number, value in zip(numbers, values, strict=True):
                    column[number] = value
        for classifier in self.classifiers:
            parts |= classifier.score(ranks, samples, group_size)
        totals: Scores = []
        for number in range(len(samples)):
            terms = [weight * x for name, weight in self.weights.items() if (x := parts[name][number]) is not None]
            totals.append(sum(terms) if terms else None)
        return Scored(totals, parts)

    def measure(
        self,
        ranks: Ranks,
        samples: Sequence[Sample],
        tokenizer: Any,
        progress: TrainingProgress = TrainingProgress(),  # noqa: B008
    ) -> dict[str, Scores]:
        """The metric function sees all samples in one call, so it can compare them."""

        def measure(function: Function) -> dict[str, Scores]:
            with leaving_no_process():
                return Call(function, samples, tokenizer, progress).metrics()

        return ranks.map(measure, [self._metrics])[0] if self._metrics else {}


def means(parts: dict[str, Scores], prefix: str = "") -> dict[str, float]:
    scored = {name: [x for x in scores if x is not None] for name, scores in parts.items()}
    return {prefix + name: float(np.mean(scores)) for name, scores in scored.items() if scores}
