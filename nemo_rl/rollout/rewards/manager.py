"""All of a run's rewards, weighted and summed, with the work spread over the ranks.

Each group of completions has one owner rank, which alone decodes its text and calls the reward functions on it.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, PositiveFloat, model_validator

from nemo_rl.rollout.rewards.arguments import Sample, TrainingProgress
from nemo_rl.rollout.rewards.classifier import Classifier
from nemo_rl.rollout.rewards.deadline import leaving_no_process
from nemo_rl.rollout.rewards.function import EXTRA, Call, Function, NamedFunction, Scores
from nemo_rl.settings import Location, Settings, listed
from nemo_rl.types.context import RunContext
from nemo_rl.types.ranks import Ranks, owned_ranges


class RewardSettings(Settings):
    fn: Annotated[tuple[NamedFunction, ...], BeforeValidator(listed)] = ()
    """`file.py:name` or `module:name`, or a list."""
    model: Annotated[tuple[Location, ...], BeforeValidator(listed)] = ()
    """A sequence classifier, or a list."""
    weights: Annotated[tuple[float, ...], BeforeValidator(listed)] = ()
    """One for each function, then each model. By default all 1."""
    label: str | None = None
    """The label whose probability is the score. By default the second of two."""
    metric_fn: NamedFunction | None = None
    """A function for evaluation alone."""
    timeout: PositiveFloat = 600
    """Seconds for one call of a function."""

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.fn) + len(self.model):
            raise ValueError("reward.weights needs one number for each function, and then for each model")
        return self


class RewardManager:
    def __init__(self, settings: RewardSettings) -> None:
        self._functions = [Function.named(fn, "reward.fn", settings.timeout, "reward") for fn in settings.fn]
        self.classifiers = [Classifier(path, settings.label) for path in settings.model]
        self._scorers: list[Function | Classifier] = [*self._functions, *self.classifiers]
        metric = settings.metric_fn
        self._metrics = Function.named(metric, "reward.metric_fn", settings.timeout, "metric") if metric else None
        names = [scorer.name for scorer in self._scorers]
        for number, scorer in enumerate(self._scorers, 1):
            scorer.name += f"_{number}" if names.count(scorer.name) > 1 else ""
        weights = settings.weights or [1.0] * len(names)
        self.weights = {scorer.name: weight for scorer, weight in zip(self._scorers, weights, strict=True)}

    def __bool__(self) -> bool:
        return bool(self._scorers or self._metrics)

    @property
    def arguments(self) -> set[str]:
        """The names that the functions take, with `**` if one takes any."""
        functions = [*self._functions, *filter(None, [self._metrics])]
        return {name for function in functions for name in function.arguments}

    def load(self, run: RunContext) -> None:
        for classifier in self.classifiers:
            classifier.load(run)

    def check(self, columns: Collection[str], training: bool) -> None:
        """Refuse a function that needs what rows with these columns lack. Training does not call the metric's."""
        for function in [*self._functions, *([self._metrics] if self._metrics and not training else [])]:
            function.check(columns)

    def score(
        self,
        ranks: Ranks,
        samples: Sequence[Sample],
        tokenizer: Any,
        group_size: int = 1,
        progress: TrainingProgress = TrainingProgress(),  # noqa: B008
    ) -> tuple[Scores, dict[str, list[Any]]]:
        """Each sample's reward, and its parts. The reward sums the parts that are not None, if there are any."""

        def score_owned(owned: range) -> dict[str, list[Any]]:
            with leaving_no_process(), ExitStack() as stack:
                calls = {}
                for function in sorted(self._functions, key=lambda x: not x.is_async):  # which then run meanwhile
                    calls[function] = Call(function, samples[owned.start : owned.stop], tokenizer, progress)
                    stack.callback(calls[function].cancel)
                return {name: x for function in self._functions for name, x in calls[function].scores().items()}

        ranges = owned_ranges(len(samples), ranks.size, group_size)
        scored = ranks.map(score_owned, ranges) if self._functions else [{} for _ in ranges]
        parts = {
            name: [x for owned, own in zip(ranges, scored, strict=True) for x in own.get(name, [None] * len(owned))]
            for name in dict.fromkeys(name for own in scored for name in own)
        }
        for classifier in self.classifiers:
            parts |= classifier.score(ranks, samples, group_size)
        totals: Scores = []
        for number in range(len(samples)):
            terms = [weight * x for name, weight in self.weights.items() if (x := parts[name][number]) is not None]
            totals.append(sum(terms) if terms else None)
        return totals, parts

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
    scored = {
        name: [x for x in scores if x is not None] for name, scores in parts.items() if not name.startswith(EXTRA)
    }
    return {prefix + name: float(np.mean(scores)) for name, scores in scored.items() if scores}
