"""From settings to the objects of a run: its algorithm, data, strategy and trainer."""

import os
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pytorch_lightning import Trainer

from nemo_rl import console
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.config import parse
from nemo_rl.data.store import Facts
from nemo_rl.errors import UserError
from nemo_rl.lightning import machine
from nemo_rl.lightning.callbacks import LogCompletions, WinRate
from nemo_rl.lightning.datamodule import DataModule
from nemo_rl.lightning.folder import RunFolder
from nemo_rl.lightning.identity import check_same, identity
from nemo_rl.lightning.loggers import check_logger
from nemo_rl.lightning.stored import StoredRun
from nemo_rl.lightning.strategy import MegatronStrategy
from nemo_rl.models.adapter import read_adapter
from nemo_rl.parameters import check_stored_heads
from nemo_rl.planning import layouts, sheet
from nemo_rl.planning.memory import Estimate, Layout, assumed_lengths
from nemo_rl.tasks import BUILT_IN, Task

Records = Iterable[Any] | None


class Job:
    """Making one finds what is wrong while that costs seconds on one process."""

    def __init__(self, values: Mapping[str, Any], planning: bool = False) -> None:
        self.kind, self.config = parse(values)
        config = self.config
        check_logger(config.logger)
        console.hide_bars()
        machine.prepare_cuda(2 if config.parallel.auto else config.parallel.tensor)
        self.machine = machine.find(config.trainer, config.plan if planning else None, planning or config.parallel.auto)
        self.task: Task | None = import_module(f"nemo_rl.tasks.{config.task}").TASK if config.task else None
        self.layout = Layout(**config.parallel.model_dump(exclude={"auto"}), recompute=config.model.recompute)
        self._scratch = TemporaryDirectory()
        self.algorithm = self._algorithm(Path(self._scratch.name), weights=False)
        read_adapter(config.model, self.algorithm.source.architecture, scored=self.kind.answers == "ranked")
        for blueprint in self.algorithm.blueprints().values():
            check_stored_heads(blueprint)
        if config.parallel.auto:
            # Every rank must come to the same choice before any has read the data.
            self.layout = layouts.ranked(self._estimate(Facts()))[0].layout
            self.algorithm = self._algorithm(Path(self._scratch.name), weights=False)
        else:
            config.parallel.check(self.machine.devices, self.machine.nodes)
            self.algorithm.check_layout(self.layout.tensor, self.layout.pipeline)

    def _algorithm(self, home: Path, weights: bool, share: Any = lambda make: make()) -> Algorithm:
        """A task's built-in models are made in `home`, and `share` tells the other ranks where."""
        config, settings = self.config, self.config.algorithm.model_dump(exclude_unset=True)
        model = config.model.model_dump() | {"recompute": self.layout.recompute}
        learner = "learner" if self.kind.answers in ("scored", "plain") else "improver"
        for group, key, role in ((model, "path", learner), (settings, "teacher", "teacher")):
            if (task := self.task) and group.get(key) == BUILT_IN:
                group[key] = share(lambda: task.model(home, config.run.seed, role, weights))  # noqa: B023
        generation = config.generation.model_dump(exclude_unset=True)
        algorithm = self.kind(
            model, reward=dict(config.reward), optim=config.optim.model_dump(), generation=generation, **settings
        )
        algorithm.date = config.run.date
        algorithm.limit_rows(config.data.max_length)
        return algorithm

    def take_task_models(self, strategy: MegatronStrategy) -> None:
        """Built-in models are kept in the run folder, so their weights are made only once it is open."""
        if BUILT_IN in (self.config.model.path, getattr(self.config.algorithm, "teacher", None)):
            self.algorithm = self._algorithm(strategy.folder.path / "task", True, strategy.topology.from_first)

    def data(self, train: Records = None, evaluation: Records = None) -> DataModule:
        options = self.config.data.model_dump(exclude_unset=True)
        options |= {"train_files": options.pop("train", ()), "eval_files": options.pop("eval", ())}
        spare = self.task.eval() if self.task else ()
        return DataModule(train, evaluation, self.config.batch.size, spare_prompts=spare, **options)

    def trainer(self) -> Trainer:
        config, layout, limits = self.config, self.layout, self.config.trainer
        strategy = MegatronStrategy(
            tensor=layout.tensor,
            pipeline=layout.pipeline,
            sequence=layout.sequence,
            max_tokens=config.batch.max_tokens,
            run=config.run.model_dump(),
        )
        strategy.task, strategy.logger = config.task, config.logger
        callbacks: list[Any] = [LogCompletions(**dict(config.completions))]
        trainer = Trainer(
            strategy=strategy,
            accelerator=machine.accelerator(self.machine),
            devices=self.machine.devices,
            num_nodes=self.machine.nodes,
            precision=self.machine.precision,  # type: ignore[arg-type]
            **limits.duration,
            max_time=limits.max_time,
            callbacks=callbacks + ([WinRate(**dict(config.judge))] if config.judge else []),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_autolog_hparams=False,
        )
        if config.model.attention == "flash":
            config.model.use_flash(strategy.root_device, strategy.dtype, self.algorithm.source.architecture.head_size)
        return trainer

    def plan(self) -> None:
        os.environ["RANK"] = "0"
        console.calm()
        config, facts, rows, steps = self.config, Facts(), list[Any](), self.config.trainer.max_steps
        self.algorithm.check_training()
        if config.judge:
            WinRate(**dict(config.judge))
        sample = self.task.sample(self.kind.answers) if self.task and not config.data.train else None
        if config.data.train or sample:
            data = self.data(sample)
            data.resolve(self.algorithm, training=True, judged=bool(config.judge))
            data.facts, rows = data.load(self.algorithm, judged=bool(config.judge))
            facts, steps = data.facts, data.steps(**config.trainer.duration)
            self._check_run_folder(data)
        if config.judge and (config.data.train or sample) and all(row.prompt is None for row in rows):
            raise UserError(f"a win rate needs replies, and {self.kind.__name__} gives none on this data")
        if self.algorithm.source.has_local_weights:
            _ = self.algorithm.source.tensors  # which checks their names and shapes
        estimate = self._estimate(facts, sum(row.prompt is not None for row in rows))
        sheet.show(estimate, facts.size, steps, config.run.most_checkpoints(steps))

    def _check_run_folder(self, data: DataModule) -> None:
        """As training would, except that the weights are not hashed."""
        if self.config.run.dir:
            folder = RunFolder(Path(self.config.run.dir).expanduser())
            folder.check_ours()
            if stored := StoredRun.to_resume(folder.path):
                check_same(stored.identity, identity(self.algorithm, data, self.config.run), folder)

    def _estimate(self, facts: Facts, decodes: int = 0) -> Estimate:
        config = self.config
        lengths = facts.lengths or assumed_lengths(self.algorithm, config.data.max_length)
        rows = min(config.batch.size, facts.size or config.batch.size)
        return Estimate(self.algorithm, self.machine, self.layout, lengths, rows, config.batch.max_tokens, decodes)
