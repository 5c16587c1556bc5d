"""All the settings of a run, validated together before any model is built or rank started."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import create_model, model_validator

import nemo_rl
from nemo_rl.data.settings import DataSettings
from nemo_rl.errors import UserError
from nemo_rl.experience import GenerationSettings
from nemo_rl.lightning.settings import (
    BatchSettings,
    CompletionSettings,
    ParallelSettings,
    PlanSettings,
    RunSettings,
    TrainerSettings,
)
from nemo_rl.models.settings import ModelSettings
from nemo_rl.policy import OptimSettings
from nemo_rl.rewards.judges import JudgeSettings
from nemo_rl.rewards.panel import RewardSettings
from nemo_rl.settings import Settings, locate, merge, suggest

if TYPE_CHECKING:
    from nemo_rl.algorithms.base import Algorithm

_CLASSES = ("ILQL", "PPO", "GRPO", "RLOO", "RFT", "SFT", "Reward", "DPO", "IPO", "CPO", "SimPO", "ORPO", "KTO", "GKD")
ALGORITHMS = {name.lower(): name for name in _CLASSES}


class LayoutSettings(ParallelSettings):
    auto: bool = False
    """Takes the first layout that `nemo-rl plan` would list with no data. Also `parallel=auto`."""

    @model_validator(mode="after")
    def _open_if_auto(self) -> Self:
        if self.auto and self.tensor * self.pipeline > 1:
            raise ValueError("parallel=auto chooses parallel.tensor and parallel.pipeline, so leave them out")
        return self


class Config(Settings):
    task: Literal["randomwalks", "sentiment", "arithmetic"] | None = None
    """A preset of model, data and reward: `randomwalks`, `sentiment` or `arithmetic`."""
    algorithm: Settings = Settings()
    model: ModelSettings
    parallel: LayoutSettings = LayoutSettings()
    data: DataSettings = DataSettings()
    batch: BatchSettings = BatchSettings()
    optim: OptimSettings = OptimSettings()
    generation: GenerationSettings = GenerationSettings()
    reward: RewardSettings = RewardSettings()
    judge: JudgeSettings = JudgeSettings()
    completions: CompletionSettings = CompletionSettings()
    plan: PlanSettings = PlanSettings()
    run: RunSettings = RunSettings()
    logger: Literal["tensorboard", "wandb", "none"] = "tensorboard"
    """`tensorboard`, `wandb` (needs `pip install wandb`) or `none`. Only `wandb` sends anything out."""
    trainer: TrainerSettings = TrainerSettings()


def check(values: Mapping[str, Any]) -> None:
    """All but the algorithm's own settings, whose class takes seconds to import. The model may be named later."""
    model = values.get("model")
    named = {"path": "later", **model} if isinstance(model, Mapping) else model or {"path": "later"}
    Config.parse({**values, "algorithm": {}, "model": named})


def parse(values: Mapping[str, Any]) -> tuple[type["Algorithm"], Config]:
    """`algorithm` is a name or a class, or its settings with one of those as `_target_`."""
    given = values.get("algorithm")
    settings = dict(given) if isinstance(given, Mapping) else {"_target_": given}
    kind = algorithm_class(settings.pop("_target_", None))
    model = values.get("model") or {}
    whole = create_model("Config", __base__=Config, algorithm=(kind.Settings, ...))
    groups = {"algorithm": settings, "model": model if isinstance(model, Mapping) else {"path": model}}
    return kind, whole.parse(merge(kind.defaults, {**values, **groups}))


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
