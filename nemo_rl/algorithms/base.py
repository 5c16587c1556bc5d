"""The loop that every algorithm shares.

A step is one Lightning batch: episodes, `make_experience`, `prepare`, and then its updates, each of
which is one optimizer step on `loss`.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl import console
from nemo_rl.algorithms.configured import ConfiguredModule
from nemo_rl.data.messages import Chat
from nemo_rl.data.rows import Row
from nemo_rl.data.store import TrainingData
from nemo_rl.data.text import numbered
from nemo_rl.errors import OutOfMemory, SharedError, UserError
from nemo_rl.rollout.agent.turns import Agent
from nemo_rl.rollout.backlog import Backlog
from nemo_rl.rollout.experience import make_experience
from nemo_rl.rollout.log import RolloutLog
from nemo_rl.rollout.settings import DecodingSettings
from nemo_rl.rollout.source import RolloutSource
from nemo_rl.types.batch import Batch
from nemo_rl.types.context import ORDER_STREAM, RunContext
from nemo_rl.types.episode import Episode, Work
from nemo_rl.types.policy import Output, Policy

_MAX_BAD_STEPS = 3
_KEPT_EPISODES = 4


class _Step(torch.optim.Optimizer):
    """Lightning counts calls of its optimizer, so it gets one that runs a whole step."""

    def __init__(self) -> None:
        super().__init__([torch.zeros(0, device="cpu")], {})

    def step(self, closure: Any = None) -> Any:
        return closure()


class Algorithm(ConfiguredModule):
    """A subclass gives `Settings` and `loss`, and as it needs `heads`, `prepare` and `steer`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.policies: dict[str, Policy] = {}
        self.state: dict[str, Any] = {"bad_steps": 0, "warnings": {}}  # what a checkpoint keeps besides tensors
        self.memo: dict[str, Tensor] = {}  # host tensors that it keeps too, the same on every rank
        self.metrics: dict[str, float] = {}  # of the step in progress
        self.work = Work(0, 0, 0)  # of the last step
        self.latest_episodes: Sequence[Episode] = ()  # a few of those that it was last trained on
        self.rollout_log: RolloutLog | None = None  # of the last step, if it was scored
        self._state_before_step: tuple[dict[str, Any], Backlog] | None = None  # while a step is in progress
        self._changed_weights = False  # whether that step may have
        self._run: RunContext | None = None
        self.automatic_optimization = False

    def warn(self, topic: str, text: str) -> None:
        """Say it once in a run, on the console and in the report."""
        if topic not in self.state["warnings"]:
            self.state["warnings"] = self.state["warnings"] | {topic: text}
            console.say(f"warning: {text}")

    def check_learned(self) -> None:
        """At the end of a run, say so if it had nothing to learn from."""

    def contents(self) -> dict[str, Any]:
        """Hashes of the other models that it trains with, which a resume may not change either. Every rank calls it."""
        return {}

    def collect(self, rows: Sequence[Row]) -> list[Episode]:
        return [episode for row in rows for episode in row.episodes]

    def experience(self, episodes: Sequence[Episode]) -> Batch:
        return make_experience(episodes)

    def prepare(self, batch: Batch) -> Batch:
        """Add columns that depend on the whole step, such as advantages."""
        return batch

    def loss(self, batch: Batch, output: Output) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and the metrics of a micro-batch. Use only the batch's own means, which add up over an update."""
        raise NotImplementedError

    def update(self, batch: Batch, lr: float) -> dict[str, float]:
        return self.policy.update(batch, self.loss, lr, self.head_lr())

    def peak_head_lr(self) -> float | None:
        """None where the heads share the model's learning rate."""
        return None

    def head_lr(self) -> float | None:
        peak = self.peak_head_lr()
        if peak is None:
            return None
        return self.optim.model_copy(update={"lr": peak}).learning_rate(self.step, self.run.steps)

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

    def join(self, run: RunContext, data: TrainingData) -> None:
        """The strategy calls this once the ranks are up and the data is read, before Lightning's `setup`."""
        if self.policies:
            raise UserError("this module has been fitted. Make a new one; with the same run.dir it resumes.")
        self._run, self.data = run, data

    @property
    def run(self) -> RunContext:
        if self._run is None:
            raise UserError(f"{type(self).__name__} needs Trainer(strategy=nemo_rl.MegatronStrategy(...))")
        return self._run

    @property
    def step(self) -> int:
        """The step in progress, counted from 1."""
        return self.trainer.global_step + 1

    def configure_model(self) -> None:
        if self.run.steps:
            self.check_training()
        for name, spec in self.model_specs().items():
            self.policies[name] = self.run.build_policy(replace(spec, trained=self.run.steps > 0))
        self.reward_manager.load(self.run)
        self.run.ranks.barrier()  # which waits for as long as a reward model's download takes
        agent = Agent(self.toolbox, self.rollout, self.encoder, self.context_length) if self.toolbox else None
        self.rollouts = RolloutSource(self.run, self.data, self.policy, self.encoder, self.reward_manager, agent)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _Step()

    def training_step(self, rows: Sequence[Row]) -> dict[str, Any]:
        optimizer: Any = self.optimizers()
        self._state_before_step = copy.deepcopy(self.state), self.rollouts.backlog
        metrics = optimizer.step(closure=lambda: self._run_step(rows))
        self._state_before_step, self._changed_weights = None, False
        return metrics

    def take_rollout_log(self) -> RolloutLog | None:
        """It holds the step's rollouts and their environments, which are freed with it."""
        log, self.rollout_log = self.rollout_log, None
        return log

    def abandon_step(self) -> bool:
        """After a failure: go back to the end of the last step. False if the weights may have changed since."""
        if self._state_before_step and not self._changed_weights:
            self.state, self.rollouts.backlog = self._state_before_step
        return not self._changed_weights

    def _run_step(self, rows: Sequence[Row]) -> dict[str, float]:
        lr = self.optim.learning_rate(self.step, self.run.steps)
        self.metrics = {"train/lr": lr}
        episodes = self.collect(rows)
        self.metrics |= {"train/episodes": len(episodes), "train/tokens": sum(len(e.tokens) for e in episodes)}
        self.work = Work.of(episodes)
        latest = [replace(episode, skipped=False) for episode in episodes[:_KEPT_EPISODES]]
        self.latest_episodes, self._changed_weights = latest or self.latest_episodes, True
        updates = self.policy.updates
        try:
            results = self._learn(episodes, lr)
        except OutOfMemory:
            self._changed_weights = self.policy.updates > updates
            raise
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
        random = np.random.default_rng([self.run.seed, ORDER_STREAM, self.step])
        with ExitStack() as stack:
            for policy in self.policies.values() if not self.answers else ():
                stack.enter_context(policy.reusing())
            if not episodes:  # leaving `reusing` still drops what the engine kept of this step's rollouts
                return []
            batch = self.prepare(self.experience(episodes))
            if self.rollout_log:
                self.rollout_log.note_advantages(batch)
            parts = batch.split(minibatches)
            return [self.update(parts[n], lr) for _ in range(epochs) for n in random.permutation(len(parts))]

    def generate(self, prompts: Sequence[str | Chat], **generation: Any) -> list[str]:
        """Completions of the trained policy, with any `generation.*` settings changed. Call it on every rank."""
        settings = DecodingSettings.parse(self.generation.evaluation.model_dump() | generation, "generation")
        rows = self.prompt_reader(settings=self.data.settings).all(numbered(prompts, "prompts"))
        return [sample.output for sample in self.rollouts.for_evaluation(rows, settings, self.steer).samples]
