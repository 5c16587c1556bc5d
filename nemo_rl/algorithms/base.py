"""The loop that every algorithm shares.

A step is one Lightning batch: episodes, `make_experience`, `prepare`, and then its updates, each of
which is one optimizer step on `loss`.
"""

import datetime
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from nemo_rl import console
from nemo_rl.batch import Batch, Episode
from nemo_rl.data.codec import Codec
from nemo_rl.data.drafts import Answers
from nemo_rl.data.messages import Chat
from nemo_rl.data.rows import Reader, Row
from nemo_rl.data.store import Facts
from nemo_rl.data.text import numbered
from nemo_rl.errors import SharedError, UserError
from nemo_rl.experience import DecodingSettings, GenerationSettings, Rollouts, make_experience
from nemo_rl.models.settings import ModelSettings
from nemo_rl.models.source import Source
from nemo_rl.policy import Blueprint, Head, OptimSettings, Output, Policy, Steer
from nemo_rl.rewards.arguments import Progress
from nemo_rl.rewards.function import EXTRA
from nemo_rl.rewards.panel import Panel, RewardSettings, means
from nemo_rl.settings import Settings, flatten, merge

Group = Mapping[str, Any]

# Each use of randomness has its own stream, keyed by the seed, this number and the step.
ROLLOUT_STREAM, EVALUATION_STREAM, ORDER_STREAM, DATA_STREAM, CHOICE_STREAM = range(5)
_MAX_BAD_STEPS = 3


class Judged(NamedTuple):
    rewards: list[float | None]  # of each rollout
    metrics: dict[str, float]  # of them all
    columns: dict[str, list[Any]]  # that reward functions logged for each


class _Step(torch.optim.Optimizer):
    """Lightning counts calls of its optimizer, so it gets one that runs a whole step."""

    def __init__(self) -> None:
        super().__init__([torch.zeros(0, device="cpu")], {})

    def step(self, closure: Any = None) -> Any:
        return closure()


class Algorithm(LightningModule):
    """A subclass gives `Settings` and `loss`, and as it needs `heads`, `prepare` and `steer`."""

    Settings: ClassVar[type[Settings]] = Settings
    defaults: ClassVar[Group] = {}  # for the groups `optim` and `generation`
    answers: ClassVar[Answers | None] = "scored"  # what it takes from the data; None for prompts alone
    stands_alone: ClassVar[bool] = True  # whether its loss means anything on a model without its run
    decoding_settings: ClassVar[frozenset[str]] = frozenset()  # which do not change what is trained
    head_settings: ClassVar[frozenset[str]] = frozenset()  # if any, the heads are exported with these
    steer: Steer | None = None

    def __init__(
        self,
        model: str | PathLike[str] | Group,
        *,
        reward_fn: Callable[..., Any] | Sequence[Any] | None = None,
        metric_fn: Callable[..., Any] | None = None,
        reward: Group | None = None,
        optim: Group | None = None,
        generation: Group | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        functions = {name: fn for name, fn in (("fn", reward_fn), ("metric_fn", metric_fn)) if fn}
        self._given = {
            "model": model if isinstance(model, Mapping) else {"path": model},
            "optim": optim or {},
            "generation": generation or {},
            "reward": {**(reward or {}), **functions},
            "algorithm": settings,
        }
        self.policies: dict[str, Policy] = {}
        self.state: dict[str, Any] = {"bad_steps": 0, "warnings": {}}  # what a checkpoint keeps besides tensors
        self.memo: dict[str, Tensor] = {}  # host tensors that it keeps too, the same on every rank
        self.metrics: dict[str, float] = {}  # of the step in progress
        self.latest_episodes: Sequence[Episode] = ()  # that it was trained on
        self.changed_weights = False  # whether the step in progress may have, so that it must end before a save
        self.date: datetime.date | None = None  # the run's, for chat templates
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
        self.source = Source(model.path, model.chat_template, unsteered=self.steer is not None)
        exported = {name: x for name, x in self.source.head_settings.items() if name in self.head_settings}
        self.settings: Any = self.Settings.parse(exported | dict(groups["algorithm"]), "algorithm")
        self.panel = Panel(self.reward)
        self.generation = self._generation.within(self.source.architecture.context)
        vars(self).pop("codec", None)

    @classmethod
    def defaults_for(cls, lora: bool) -> Group:
        """An adapter wants about ten times the learning rate of full training."""
        lr = cls.defaults.get("optim", {}).get("lr", OptimSettings().lr)
        return merge(cls.defaults, {"optim": {"lr": float(f"{10 * lr:.6g}")}}) if lora else cls.defaults

    def limit_rows(self, max_length: int | None) -> int:
        """Fit the default length of a completion to `data.max_length`. Gives the most tokens that a row may have."""
        limit = min(max_length or self.context, self.context)
        self.generation = self._generation.within(limit)
        return limit

    def warn(self, topic: str, text: str) -> None:
        """Say it once in a run, on the console and in the report."""
        if topic not in self.state["warnings"]:
            self.state["warnings"] = self.state["warnings"] | {topic: text}
            console.say(f"warning: {text}")

    @cached_property
    def codec(self) -> Codec:
        return Codec.of(self.source, self.date)

    def check_layout(self, tensor: int, pipeline: int) -> None:
        for plan in self.blueprints().values():
            plan.check(tensor, pipeline)

    def check_training(self) -> None:
        """Refuse settings that can evaluate but not train."""

    def check_learned(self) -> None:
        """At the end of a run, say so if it had nothing to learn from."""

    def heads(self) -> tuple[Head, ...]:
        return ()

    def blueprint(self) -> Blueprint:
        return Blueprint(self.source, self.model_settings, self.optim, self.heads())

    def blueprints(self) -> dict[str, Blueprint]:
        return {"policy": self.blueprint()}

    @property
    def samples(self) -> bool:
        """Whether training needs the model's own replies."""
        return not self.answers

    def reader(self) -> Reader:
        """For the training rows."""
        return Reader(self.codec, self.samples, self.answers, reply_length=self.generation.max_new_tokens)

    def identity(self) -> dict[str, Any]:
        """Its settings that a resume may not change."""
        values = flatten(self.settings.model_dump(exclude=set(self.decoding_settings)), "algorithm.")
        if self.samples:
            values |= flatten(self.generation.model_dump(exclude={"eval", "max_cache_tokens"}), "generation.")
        return values

    def contents(self) -> dict[str, Any]:
        """Hashes of the other models that it trains with, which a resume may not change either."""
        return {}

    def collect(self, rows: Sequence[Row]) -> list[Episode]:
        return [episode for row in rows for episode in row.episodes]

    def experience(self, episodes: Sequence[Episode]) -> Batch:
        return make_experience(episodes)

    def prepare(self, batch: Batch) -> Batch:
        """Add columns that depend on the whole step, such as advantages."""
        return batch

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        """A micro-batch's share of the loss and of each metric. Use only the batch's own means."""
        raise NotImplementedError

    def update(self, batch: Batch, lr: float) -> dict[str, float]:
        return self.policy.update(batch, self.loss, lr, self.head_lr())

    def peak_head_lr(self) -> float | None:
        """None where the heads share the model's learning rate."""
        return None

    def head_lr(self) -> float | None:
        peak = self.peak_head_lr()
        return None if peak is None else self.optim.model_copy(update={"lr": peak}).rate(self.step, self.host.steps)

    def after_updates(self) -> None:
        """Called at the end of each step that updated the policy."""

    def calibrate(self) -> dict[str, float]:
        """Fit what decoding needs to the present weights, before an evaluation or a checkpoint. Gives metrics."""
        return {}

    @property
    def passes(self) -> tuple[int, int]:
        """Epochs over a step's experience, and minibatches in each."""
        return 1, 1

    @property
    def policy(self) -> Policy:
        return self.policies["policy"]

    @property
    def host(self) -> Any:
        """The `MegatronStrategy`, which builds policies and knows the run's seed and length."""
        return self.trainer.strategy

    @property
    def data(self) -> Facts:
        return self._datamodule.facts

    @property
    def _datamodule(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def training_sample(self, count: int) -> list[Row]:
        """At most `count` training rows, the same at every call and on every rank."""
        return self._datamodule.sample(count)

    @property
    def context(self) -> int:
        """The most tokens that a row may have."""
        return self.source.architecture.context

    @property
    def step(self) -> int:
        """The step in progress, counted from 1."""
        return self.trainer.global_step + 1

    def configure_model(self) -> None:
        if not hasattr(self.host, "build_policy"):
            raise UserError(f"{type(self).__name__} needs Trainer(strategy=nemo_rl.MegatronStrategy(...))")
        if self.policies:
            raise UserError("this module has been fitted. Make a new one; with the same run.dir it resumes.")
        if self.host.steps:
            self.check_training()
        for name, plan in self.blueprints().items():
            self.policies[name] = self.host.build_policy(replace(plan, trained=self.host.steps > 0))
        self.panel.load(self.host)
        self.host.barrier()  # which waits for as long as a reward model's download takes

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _Step()

    def training_step(self, rows: Sequence[Row]) -> dict[str, Any]:
        optimizer: Any = self.optimizers()
        return optimizer.step(closure=lambda: self._run_step(rows))

    def _run_step(self, rows: Sequence[Row]) -> dict[str, float]:
        lr = self.optim.rate(self.step, self.host.steps)
        self.metrics = {"train/lr": lr}
        episodes = self.collect(rows)
        self.metrics |= {"train/episodes": len(episodes), "train/tokens": sum(len(e.tokens) for e in episodes)}
        self.latest_episodes, self.changed_weights = episodes or self.latest_episodes, True
        results = self._learn(episodes, lr) if episodes else []
        applied = [result for result in results if math.isfinite(result["loss"] + result["grad_norm"])]
        self.metrics |= {"train/updates": len(applied), "train/skipped": len(results) - len(applied)}
        columns = defaultdict(list)
        for result in applied or results or [{"loss": 0.0, "grad_norm": 0.0}]:
            for name, value in result.items():
                columns[name if "/" in name else f"train/{name}"].append(value)
        self.metrics |= {name: sum(values) / len(values) for name, values in columns.items()}
        if applied:
            self.state["bad_steps"] = 0
            self.after_updates()
        elif results:
            self.warn("skipped", f"from step {self.step} on, some steps were skipped as their loss was not finite")
            self.count_bad_step("the loss or its gradient was not finite. Lower optim.lr, or check the rewards")
        return self.metrics

    def count_bad_step(self, cause: str) -> None:
        self.state["bad_steps"] += 1
        if self.state["bad_steps"] >= _MAX_BAD_STEPS:
            raise SharedError(f"stopped at step {self.step}: in {_MAX_BAD_STEPS} steps in a row {cause}.")

    def _learn(self, episodes: Sequence[Episode], lr: float) -> list[dict[str, float]]:
        epochs, minibatches = self.passes
        random = np.random.default_rng([self.host.seed, ORDER_STREAM, self.step])
        with ExitStack() as stack:
            for policy in self.policies.values() if not self.answers else ():
                stack.enter_context(policy.reusing())
            parts = self.prepare(self.experience(episodes)).split(minibatches)
            return [self.update(parts[n], lr) for _ in range(epochs) for n in random.permutation(len(parts))]

    def roll_out(self, rows: Sequence[Row]) -> Rollouts:
        key = (self.host.seed, ROLLOUT_STREAM, self.step)
        return Rollouts.draw(self.policy, self.codec, rows, self.generation, key)

    @property
    def progress(self) -> Progress:
        done = self.trainer.global_step
        return Progress(done, self.host.steps, done / max(1, self._datamodule.steps_per_epoch))

    def judge(self, rollouts: Rollouts, group_size: int = 1) -> Judged:
        with self.host.stopwatch("reward"):
            samples, tokenizer = rollouts.samples, self.codec.tokenizer
            rewards, parts = self.panel.score(self.policy, samples, tokenizer, group_size, self.progress)
        metrics = means({"reward": rewards}) | means(parts, "reward/") | rollouts.statistics()
        columns = {name.removeprefix(EXTRA): x for name, x in parts.items() if name.startswith(EXTRA)}
        return Judged(rewards, metrics | ({"unscored": rewards.count(None)} if parts else {}), columns)

    def generate(self, prompts: Sequence[str | Chat], **generation: Any) -> list[str]:
        """Replies of the trained policy, with any `generation.*` settings changed. Call it on every rank."""
        settings = DecodingSettings.parse(self.generation.evaluation.model_dump() | generation, "generation")
        rows = Reader(self.codec, prompts=True, settings=self._datamodule.settings).all(numbered(prompts, "prompts"))
        return [sample.output for sample in self.reply(rows, settings).samples]

    def reply(self, rows: Sequence[Row], settings: DecodingSettings, *turn: int) -> Rollouts:
        """Every evaluation draws the same noise. Each `turn` has its own."""
        key = (self.host.seed, EVALUATION_STREAM, *turn)
        return Rollouts.draw(self.policy, self.codec, rows, settings, key, self.steer)

    def head_width(self) -> int:
        return self.settings.head_width or 2 * self.source.architecture.hidden
