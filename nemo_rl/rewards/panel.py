"""All of a run's rewards, weighted and summed, with the work spread over the ranks."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, PositiveFloat, model_validator

from nemo_rl.policy import Policy
from nemo_rl.rewards.arguments import Progress, Sample
from nemo_rl.rewards.classifier import Classifier, Host
from nemo_rl.rewards.deadline import leaving_no_process
from nemo_rl.rewards.function import EXTRA, Call, Function, NamedFunction, Scores
from nemo_rl.settings import Location, Settings, listed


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


class Panel:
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

    def load(self, host: Host) -> None:
        for classifier in self.classifiers:
            classifier.load(host)

    def check(self, columns: Collection[str], training: bool) -> None:
        """Refuse a function that needs what rows with these columns lack. Training does not call the metric's."""
        for function in [*self._functions, *([self._metrics] if self._metrics and not training else [])]:
            function.check(columns)

    def score(
        self,
        policy: Policy,
        samples: Sequence[Sample],
        tokenizer: Any,
        group_size: int = 1,
        progress: Progress = Progress(),  # noqa: B008
    ) -> tuple[Scores, dict[str, list[Any]]]:
        """Each sample's reward, and its parts. The reward sums the parts that are not None, if there are any."""

        def score_share(share: Sequence[Sample]) -> dict[str, list[Any]]:
            with leaving_no_process(), ExitStack() as stack:
                calls = {}
                for function in sorted(self._functions, key=lambda x: not x.is_async):  # which then run meanwhile
                    calls[function] = Call(function, share, tokenizer, progress)
                    stack.callback(calls[function].cancel)
                return {name: x for function in self._functions for name, x in calls[function].scores().items()}

        groups = np.array_split(range(len(samples) // group_size), min(len(samples) // group_size, policy.workers))
        shares = [samples[numbers[0] * group_size : (numbers[-1] + 1) * group_size] for numbers in groups]
        scored = policy.map(score_share, shares) if self._functions else [{} for _ in shares]
        parts = {
            name: [x for share, own in zip(shares, scored, strict=True) for x in own.get(name, [None] * len(share))]
            for name in dict.fromkeys(name for own in scored for name in own)
        }
        for classifier in self.classifiers:
            parts |= classifier.score(policy, samples)
        totals: Scores = []
        for number in range(len(samples)):
            terms = [weight * x for name, weight in self.weights.items() if (x := parts[name][number]) is not None]
            totals.append(sum(terms) if terms else None)
        return totals, parts

    def measure(
        self,
        policy: Policy,
        samples: Sequence[Sample],
        tokenizer: Any,
        progress: Progress = Progress(),  # noqa: B008
    ) -> dict[str, Scores]:
        """The metric function sees all samples in one call, so it can compare them."""

        def measure(function: Function) -> dict[str, Scores]:
            with leaving_no_process():
                return Call(function, samples, tokenizer, progress).metrics()

        return policy.map(measure, [self._metrics])[0] if self._metrics else {}


def means(parts: dict[str, Scores], prefix: str = "") -> dict[str, float]:
    scored = {
        name: [x for x in scores if x is not None] for name, scores in parts.items() if not name.startswith(EXTRA)
    }
    return {prefix + name: float(np.mean(scores)) for name, scores in scored.items() if scores}
