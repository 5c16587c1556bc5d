"""An algorithm before it runs: its settings, and the model and the rows that follow from them."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, ClassVar

from pytorch_lightning import LightningModule

from nemo_rl.data.drafts import Answers
from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.rows import Reader
from nemo_rl.errors import UserError
from nemo_rl.models.layout import Layout
from nemo_rl.models.optim import OptimSettings
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.models.settings import ModelSettings
from nemo_rl.models.spec import Head, ModelSpec
from nemo_rl.rollout.agent.dialect import Dialect
from nemo_rl.rollout.agent.toolbox import Toolbox
from nemo_rl.rollout.rewards.manager import RewardManager, RewardSettings
from nemo_rl.rollout.settings import GenerationSettings, RolloutSettings
from nemo_rl.settings import Settings, flatten, merge
from nemo_rl.types.sampler import Steer

type Group = Mapping[str, Any]


class ConfiguredModule(LightningModule):
    """The part of `Algorithm` that needs no ranks and no weights, so that a job can be checked and planned."""

    Settings: ClassVar[type[Settings]] = Settings
    defaults: ClassVar[Group] = {}  # for the groups `optim` and `generation`
    answers: ClassVar[Answers | None] = "scored"  # what it takes from the data; None for prompts alone
    stands_alone: ClassVar[bool] = True  # whether its loss means anything on a model without its run
    decoding_settings: ClassVar[frozenset[str]] = frozenset()  # which do not change what is trained
    head_settings: ClassVar[frozenset[str]] = frozenset()  # if any, the heads are exported with these
    steer: Steer | None = None

    def __init__(
        self,
        model: str | PathLike[str] | Group | ModelSettings,
        *,
        reward_fn: Callable[..., Any] | Sequence[Any] | None = None,
        metric_fn: Callable[..., Any] | None = None,
        reward: Group | RewardSettings | None = None,
        optim: Group | OptimSettings | None = None,
        generation: Group | GenerationSettings | None = None,
        rollout: Group | RolloutSettings | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        functions = {name: fn for name, fn in (("fn", reward_fn), ("metric_fn", metric_fn)) if fn}
        self._given = {
            "model": model if isinstance(model, Mapping | ModelSettings) else {"path": model},
            "optim": optim or {},
            "generation": generation or {},
            "rollout": rollout or {},
            "reward": dict(reward or {}) | functions if functions else reward or {},
            "algorithm": settings,
        }
        self._date: datetime.date | None = None
        self._read_settings(self._given)

    def inherit(self, stored: Group) -> None:
        """On a resume, take each setting that was not given from the stored run."""
        groups = merge({name: stored.get(name, {}) for name in self._given}, self._given)
        if groups != self._given:
            self._read_settings(groups)

    def _read_settings(self, given: Group) -> None:
        self.model_settings = model = ModelSettings.parse(given["model"], "model")
        groups = merge(self.defaults_for(lora=bool(model.lora.rank)), given)
        self.optim = OptimSettings.parse(groups["optim"], "optim")
        self._generation = GenerationSettings.parse(groups["generation"], "generation")
        self.reward = RewardSettings.parse(groups["reward"], "reward")
        self.pretrained = PretrainedModel(
            model.path, model.chat_template, unsteered=self.steer is not None, revision=model.revision
        )
        exported = {name: x for name, x in self.pretrained.head_settings.items() if name in self.head_settings}
        self.settings: Any = self.Settings.parse(exported | dict(groups["algorithm"]), "algorithm")
        self.rollout = RolloutSettings.parse(groups["rollout"], "rollout")
        self.toolbox = Toolbox(self.rollout)
        self.reward_manager = RewardManager(self.reward, self.toolbox)
        self.generation = self._generation.within(self.pretrained.architecture.context)
        vars(self).pop("encoder", None)

    @classmethod
    def defaults_for(cls, lora: bool) -> Group:
        """An adapter wants about ten times the learning rate of full training."""
        lr = cls.defaults.get("optim", {}).get("lr", OptimSettings().lr)
        return merge(cls.defaults, {"optim": {"lr": float(f"{10 * lr:.6g}")}}) if lora else cls.defaults

    def limit_rows(self, max_length: int | None) -> int:
        """Fit the default length of a completion to `data.max_length`. Gives the most tokens that a row may have."""
        limit = min(max_length or self.context_length, self.context_length)
        self.generation = self._generation.within(limit)
        return limit

    @cached_property
    def encoder(self) -> ChatEncoder:
        return ChatEncoder.of(self.pretrained, self._date)

    def check_layout(self, layout: Layout) -> None:
        if layout.expert > 1 and not self.pretrained.architecture.experts:
            raise UserError(f"parallel.expert={layout.expert}, but {self.pretrained.label} has no experts")
        for spec in self.model_specs().values():
            spec.check(layout)

    def check_training(self) -> None:
        """Refuse settings that can evaluate but not train."""
        if self.rollout.max_staleness and self.answers:
            raise UserError(
                f"rollout.max_staleness is for algorithms that learn from rewards, not {type(self).__name__}"
            )

    def heads(self) -> tuple[Head, ...]:
        return ()

    def model_spec(self) -> ModelSpec:
        return ModelSpec(self.pretrained, self.model_settings, self.optim, self.heads(), online=not self.answers)

    def model_specs(self) -> dict[str, ModelSpec]:
        return {"policy": self.model_spec()}

    @property
    def samples(self) -> bool:
        """Whether training needs the model's own completions."""
        return not self.answers

    def reader(self) -> Reader:
        """For the training rows."""
        longest = self.generation.max_new_tokens
        return replace(self.prompt_reader(), prompts=self.samples, answers=self.answers, max_new_tokens=longest)

    def prompt_reader(self, **options: Any) -> Reader:
        if self.toolbox:
            Dialect(self.encoder, self.toolbox.schemas).check()
        return Reader(self.encoder, prompts=True, interaction=self.toolbox.interaction, **options)

    def identity(self) -> dict[str, Any]:
        """Its settings that a resume may not change."""
        values = flatten(self.settings.model_dump(exclude=set(self.decoding_settings)), "algorithm.")
        if self.samples:
            values |= flatten(self.generation.model_dump(exclude={"eval", "max_cache_tokens"}), "generation.")
            limits = {"max_staleness", *(("max_turns", "max_result_characters") if self.toolbox else ())}
            values |= flatten(self.rollout.model_dump(include=limits), "rollout.")
        return values

    def fix_date(self, date: datetime.date | None) -> None:
        """The date that chat templates print as today's. It is needed before the data is read."""
        self._date = date
        vars(self).pop("encoder", None)

    @property
    def context_length(self) -> int:
        """The most tokens that a row may have."""
        return self.pretrained.architecture.context

    def head_width(self) -> int:
        return self.settings.head_width or 2 * self.pretrained.architecture.hidden
