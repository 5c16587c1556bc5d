"""All the settings of a run, validated together before any model is built or rank started."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt, create_model

import nemo_rl
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.errors import UserError
from nemo_rl.experience import GenerationSettings
from nemo_rl.lightning.settings import BatchSettings, DataSettings, ParallelSettings, RunSettings
from nemo_rl.models.settings import ModelSettings
from nemo_rl.policy import OptimSettings
from nemo_rl.rewards.panel import RewardSettings
from nemo_rl.settings import Settings, locate, merge, suggest

ALGORITHMS = ("ilql", "ppo", "grpo", "rloo", "rft")


def _duration(text: str) -> str:
    if not re.fullmatch(r"\d+:\d+:\d+:\d+", text):
        raise ValueError("write it as DD:HH:MM:SS")
    return text


def _unless(sentinels: tuple[Any, ...]) -> BeforeValidator:
    """Lightning's ways to say that a setting is left open."""
    return BeforeValidator(lambda value: None if value in sentinels else value)


class TrainerSettings(Settings):
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "hpu"] = "auto"
    devices: Annotated[PositiveInt | None, _unless(("auto", -1))] = None
    num_nodes: PositiveInt | None = None
    precision: Literal["bf16-mixed", "32-true"] | None = None
    max_steps: Annotated[NonNegativeInt | None, _unless((-1,))] = None
    max_epochs: Annotated[PositiveInt | None, _unless((-1,))] = None
    max_time: Annotated[str, AfterValidator(_duration)] | None = None


class Config(Settings):
    task: Literal["randomwalks", "sentiment", "arithmetic"] | None = None
    algorithm: Settings = Settings()
    model: ModelSettings
    parallel: ParallelSettings = ParallelSettings()
    data: DataSettings = DataSettings()
    batch: BatchSettings = BatchSettings()
    optim: OptimSettings = OptimSettings()
    generation: GenerationSettings = GenerationSettings()
    reward: RewardSettings = RewardSettings()
    run: RunSettings = RunSettings()
    logger: Literal["tensorboard", "wandb", "none"] = "tensorboard"
    trainer: TrainerSettings = TrainerSettings()


def parse(values: Mapping[str, Any]) -> tuple[type[Algorithm], Config]:
    """`algorithm` is a name or a class, or its settings with one of those as `_target_`."""
    given = values.get("algorithm")
    settings = dict(given) if isinstance(given, Mapping) else {"_target_": given}
    kind = _algorithm(settings.pop("_target_", None))
    model = values.get("model") or {}
    whole = create_model("Config", __base__=Config, algorithm=(kind.Settings, ...))
    groups = {"algorithm": settings, "model": model if isinstance(model, Mapping) else {"path": model}}
    return kind, whole.parse(merge(kind.defaults, {**values, **groups}))


def _algorithm(target: Any) -> type[Algorithm]:
    if target is None:
        raise UserError(f"choose an algorithm: add algorithm=NAME, one of {', '.join(ALGORITHMS)}")
    if isinstance(target, str) and not set(target) & set(".:"):
        if target not in ALGORITHMS:
            raise UserError(f"unknown algorithm {target}. {suggest(target, ALGORITHMS)}")
        return getattr(nemo_rl, target.upper())
    kind = locate(target, "algorithm._target_") if isinstance(target, str) else target
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UserError(f"algorithm._target_={target} is not a subclass of nemo_rl.Algorithm")
    return kind
