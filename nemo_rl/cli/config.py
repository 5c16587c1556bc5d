"""All the settings of a run, validated together before any model is built or rank started."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import create_model, model_validator

import nemo_rl
from nemo_rl.algorithms.settings import ALGORITHMS, BY_CLASS
from nemo_rl.data.settings import DataSettings
from nemo_rl.errors import UserError
from nemo_rl.launch.settings import ParallelSettings, PlanSettings, TrainerSettings
from nemo_rl.models.layout import Layout
from nemo_rl.models.optim import OptimSettings
from nemo_rl.models.settings import ModelSettings
from nemo_rl.rollout.rewards.judges import JudgeSettings
from nemo_rl.rollout.rewards.manager import RewardSettings
from nemo_rl.rollout.settings import GenerationSettings, RolloutSettings
from nemo_rl.run.settings import BatchSettings, CompletionSettings, RunSettings
from nemo_rl.settings import Settings, flatten, locate, merge, suggest

if TYPE_CHECKING:
    from nemo_rl.algorithms.base import Algorithm


class LayoutSettings(ParallelSettings):
    auto: bool = False
    """Whether `eval` and `generate` choose their own layout, as training does. `parallel=auto` sets it."""

    @model_validator(mode="after")
    def _open_if_auto(self) -> Self:
        if self.auto and replace(self.layout, sequence=False) != Layout():
            raise ValueError(
                "parallel=auto chooses parallel.tensor, parallel.pipeline and the other sizes, so leave them out"
            )
        return self


class Config(Settings):
    task: Literal["randomwalks", "sentiment", "arithmetic", "lookup"] | None = None
    """A preset of model, data and reward: `randomwalks`, `sentiment`, `arithmetic` or `lookup`."""
    algorithm: Settings = Settings()
    model: ModelSettings
    parallel: LayoutSettings = LayoutSettings()
    data: DataSettings = DataSettings()
    batch: BatchSettings = BatchSettings()
    optim: OptimSettings = OptimSettings()
    generation: GenerationSettings = GenerationSettings()
    rollout: RolloutSettings = RolloutSettings()
    reward: RewardSettings = RewardSettings()
    judge: JudgeSettings = JudgeSettings()
    completions: CompletionSettings = CompletionSettings()
    plan: PlanSettings = PlanSettings()
    run: RunSettings = RunSettings()
    logger: Literal["tensorboard", "wandb", "none"] = "tensorboard"
    """Where metrics are also sent: `tensorboard`, `wandb` or `none`. Only `wandb` sends anything off the machine."""
    trainer: TrainerSettings = TrainerSettings()


def check(values: Mapping[str, Any], complete: bool) -> None:
    """What can be told without the algorithm's class, which takes seconds to import.

    Settings that are not `complete` may take what is required from a stored run.
    """
    target, groups = written_out(values)
    home, _, name = str(target).rpartition(".")
    if not (kind := BY_CLASS.get(name) if home.startswith("nemo_rl.") else None):
        kind, groups["algorithm"] = Settings, {}
    required = {key: "later" for key, field in kind.model_fields.items() if field.is_required()}
    _whole(kind).parse(merge({"algorithm": required, "model": {"path": "later"}}, groups))
    if complete:
        if target is None:
            algorithm_class(target)
        _whole(kind).parse(groups)


def parse(values: Mapping[str, Any]) -> tuple[type["Algorithm"], Config]:
    """`algorithm` is a name or a class, or its settings with one of those as `_target_`."""
    target, groups = written_out(values)
    kind = algorithm_class(target)
    lora = bool(flatten(groups).get("model.lora.rank"))
    return kind, _whole(kind.Settings).parse(merge(kind.defaults_for(lora), groups))


def written_out(values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What names the algorithm, and the other settings with their short forms written out."""
    given, model = values.get("algorithm"), values.get("model") or {}
    settings = dict(given) if isinstance(given, Mapping) else {"_target_": given}
    target = settings.pop("_target_", None)
    return target, {**values, "algorithm": settings, "model": model if isinstance(model, Mapping) else {"path": model}}


def _whole(algorithm: type[Settings]) -> type[Config]:
    return create_model("Config", __base__=Config, algorithm=(algorithm, ...))


def algorithm_class(target: Any) -> type["Algorithm"]:
    if target is None:
        raise UserError(f"choose an algorithm: add algorithm=NAME, one of {', '.join(ALGORITHMS)}")
    if isinstance(target, str) and not set(target) & set(".:"):
        if target not in ALGORITHMS:
            raise UserError(f"unknown algorithm {target}. {suggest(target, ALGORITHMS)}")
        return getattr(nemo_rl, ALGORITHMS[target])
    kind = locate(target, "algorithm._target_") if isinstance(target, str) else target
    if not (isinstance(kind, type) and issubclass(kind, nemo_rl.Algorithm)):
        raise UserError(f"algorithm._target_={target} is not a subclass of nemo_rl.Algorithm")
    return kind
