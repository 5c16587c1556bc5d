"""The loop that every algorithm shares.

A step is one Lightning batch: episodes, `make_experience`, `prepare`, and then its updates, each of
which is one optimizer step on `loss`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from nemo_rl.batch import Batch, Episode
from nemo_rl.data.codec import Chat, Codec
from nemo_rl.data.files import numbered
from nemo_rl.data.rows import Reader, Row
from nemo_rl.errors import UserError
from nemo_rl.experience import DecodingSettings, GenerationSettings, Rollouts, make_experience
from nemo_rl.models.settings import ModelSettings
from nemo_rl.models.source import Source
from nemo_rl.policy import Blueprint, Head, OptimSettings, Output, Policy, Steer
from nemo_rl.rewards.panel import Panel, RewardSettings, means
from nemo_rl.settings import Settings, merge

Group = Mapping[str, Any]

# Each use of randomness has its own stream, keyed by the seed, this number and the step.
ROLLOUT_STREAM, EVALUATION_STREAM, ORDER_STREAM, DATA_STREAM = range(4)
_MAX_BAD_STEPS = 3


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
    online: ClassVar[bool] = False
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
        groups = merge(self.defaults, {"optim": optim or {}, "generation": generation or {}})
        functions = {name: fn for name, fn in (("fn", reward_fn), ("metric_fn", metric_fn)) if fn}
        self.model_settings = ModelSettings.parse(model if isinstance(model, Mapping) else {"path": model}, "model")
        self.optim = OptimSettings.parse(groups["optim"], "optim")
        self.generation = GenerationSettings.parse(groups["generation"], "generation")
        self.reward = RewardSettings.parse({**(reward or {}), **functions}, "reward")
        self.source = Source(self.model_settings.path)
        stored = {name: x for name, x in self.source.head_settings.items() if name in self.head_settings}
        self.settings: Any = self.Settings.parse(stored | settings, "algorithm")
        self.codec, self.panel = Codec(self.source), Panel(self.reward)
        self.policies: dict[str, Policy] = {}
        self.state: dict[str, float] = {"bad_steps": 0}  # what a checkpoint keeps besides tensors
        self.metrics: dict[str, float] = {}  # of the step in progress

    def heads(self) -> tuple[Head, ...]:
        return ()

    def blueprints(self) -> dict[str, Blueprint]:
        return {"policy": Blueprint(self.source, self.model_settings, self.optim, self.heads())}

    def collect(self, rows: Sequence[Row]) -> list[Episode]:
        return [replace(row.episode, row=number) for number, row in enumerate(rows) if row.episode]

    def experience(self, episodes: Sequence[Episode]) -> Batch:
        return make_experience(episodes)

    def prepare(self, batch: Batch) -> Batch:
        """Add columns that depend on the whole step, such as advantages."""
        return batch

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        """A micro-batch's share of the loss and of each metric. Use only the batch's own means."""
        raise NotImplementedError

    def update(self, batch: Batch, lr: float) -> dict[str, float]:
        return self.policy.update(batch, self.loss, lr)

    def after_updates(self) -> None:
        """Called at the end of each step that updated the policy."""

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
    def step(self) -> int:
        """The step in progress, counted from 1."""
        return self.trainer.global_step + 1

    def configure_model(self) -> None:
        if not hasattr(self.host, "build_policy"):
            raise UserError(f"{type(self).__name__} needs Trainer(strategy=nemo_rl.MegatronStrategy(...))")
        if self.policies:
            raise UserError("this module has been fitted. Make a new one; with the same run.dir it resumes.")
        for name, plan in self.blueprints().items():
            self.policies[name] = self.host.build_policy(replace(plan, trained=self.host.steps > 0))
        self.panel.load(self.host.root_device, self.host.dtype)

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
            self.count_bad_step("the loss or its gradient was not finite. Lower optim.lr, or check the rewards")
        return self.metrics

    def count_bad_step(self, cause: str) -> None:
        self.state["bad_steps"] += 1
        if self.state["bad_steps"] >= _MAX_BAD_STEPS:
            raise UserError(f"stopped at step {self.step}: in {_MAX_BAD_STEPS} steps in a row {cause}.")

    def _learn(self, episodes: Sequence[Episode], lr: float) -> list[dict[str, float]]:
        epochs, minibatches = self.passes
        random = np.random.default_rng([self.host.seed, ORDER_STREAM, self.step])
        with ExitStack() as stack:
            for policy in self.policies.values() if self.online else ():
                stack.enter_context(policy.reusing())
            parts = self.prepare(self.experience(episodes)).split(minibatches)
            return [self.update(parts[n], lr) for _ in range(epochs) for n in random.permutation(len(parts))]

    def evaluate(self, rows: Sequence[Row]) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Metrics, and a reply to each row that has a prompt. Every evaluation draws the same noise."""
        metrics: dict[str, float] = {}
        completions = []
        if episodes := [row.episode for row in rows if row.episode]:
            metrics |= self.policy.evaluate(self.prepare(self.experience(episodes)), self.loss)
        if prompted := [row for row in rows if row.prompt is not None]:
            rollouts = self._reply(prompted, self.generation.evaluation)
            rewards, scores = self.judge(rollouts)
            measured = self.panel.measure(self.policy, rollouts.samples, self.codec.tokenizer)
            metrics |= scores | means(measured)
            completions = [
                {"prompt": sample.row.prompt, "output": sample.output, "reward": reward, "finish": reply.finish}
                for sample, reply, reward in zip(rollouts.samples, rollouts.replies, rewards, strict=True)
            ]
        return {f"eval/{name}": value for name, value in metrics.items()}, completions

    def judge(self, rollouts: Rollouts, group_size: int = 1) -> tuple[list[float | None], dict[str, float]]:
        """Each rollout's reward, and metrics of them all."""
        with self.host.stopwatch("reward"):
            rewards, parts = self.panel.score(self.policy, rollouts.samples, self.codec.tokenizer, group_size)
        metrics = means({"reward": rewards}) | means(parts, "reward/") | rollouts.statistics()
        return rewards, metrics | ({"unscored": rewards.count(None)} if parts else {})

    def generate(self, prompts: Sequence[str | Chat], **generation: Any) -> list[str]:
        """Replies of the trained policy, with any `generation.*` settings changed. Call it on every rank."""
        settings = DecodingSettings.parse(self.generation.evaluation.model_dump() | generation, "generation")
        reader = Reader(self.codec, prompts=True, episodes=False, max_length=2**31, reply_length=0, columns={})
        rows = [row for row in reader.read(numbered(prompts, "prompts")) if row]
        return [sample.output for sample in self._reply(rows, settings).samples]

    def _reply(self, rows: Sequence[Row], settings: DecodingSettings) -> Rollouts:
        return Rollouts.draw(self.policy, self.codec, rows, settings, (self.host.seed, EVALUATION_STREAM), self.steer)

    def head_width(self) -> int:
        return self.settings.head_width or 2 * self.source.architecture.hidden
