"""From settings to the objects of a run: its algorithm, data, strategy and trainer."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from pytorch_lightning import Trainer

from nemo_rl import console
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.cli.config import parse, written_out
from nemo_rl.data.store import DatasetStatistics
from nemo_rl.errors import UserError
from nemo_rl.launch import machine
from nemo_rl.models.adapter import read_adapter
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.parameters import check_stored_heads
from nemo_rl.planning import layouts, summary
from nemo_rl.planning.memory import Estimate, assumed_lengths
from nemo_rl.run.callbacks import LogCompletions, WinRate
from nemo_rl.run.datamodule import DataModule
from nemo_rl.run.folder import RunFolder
from nemo_rl.run.identity import check_same, identity
from nemo_rl.run.loggers import check_logger
from nemo_rl.run.stored import StoredRun
from nemo_rl.run.strategy import MegatronStrategy
from nemo_rl.tasks import BUILT_IN, Task

GivenRows = Iterable[Any] | None


class Job:
    """Making one finds what is wrong while that costs seconds on one process."""

    def __init__(self, values: Mapping[str, Any], planning: bool = False) -> None:
        self.kind, self.config = parse(values)
        config, parallel = self.config, self.config.parallel
        # They are checked again with those of an export that the run starts from, which only the algorithm can read.
        self._algorithm_keywords = written_out(values)[1]["algorithm"]
        check_logger(config.logger)
        console.hide_bars()
        machine.prepare_cuda(parallel)
        self.machine = machine.find(config.trainer, config.plan if planning else None, planning or config.parallel.auto)
        self.task: Task | None = import_module(f"nemo_rl.tasks.{config.task}").TASK if config.task else None
        self.layout = parallel.layout
        self._scratch = TemporaryDirectory()
        self.algorithm = self._algorithm(Path(self._scratch.name), weights=False)
        read_adapter(config.model, self.algorithm.pretrained.architecture, scored=self.kind.answers == "ranked")
        for model_spec in self.algorithm.model_specs().values():
            check_stored_heads(model_spec)
        self._chooses_layout = parallel.is_open or parallel.auto
        if parallel.auto and config.trainer.max_steps == 0:  # training chooses later, once it has read its rows
            self.layout, self._chooses_layout = self._estimate(DatasetStatistics()).layout, False
        parallel.check(self.machine.devices, self.machine.nodes)
        self.algorithm.check_layout(self.layout)

    def _algorithm(self, home: Path, weights: bool, from_first: Any = lambda make: make()) -> Algorithm:
        """A task's built-in models are made in `home`, by the one rank that `from_first` runs on."""
        config, keywords = self.config, dict(self._algorithm_keywords)
        model = {"path": config.model.path}
        learner = "learner" if self.kind.answers in ("scored", "plain") else "improver"
        for group, key, role in ((model, "path", learner), (keywords, "teacher", "teacher")):
            if (task := self.task) and group.get(key) == BUILT_IN:
                group[key] = from_first(lambda: task.model(home, config.run.seed, role, weights))  # noqa: B023
        groups: dict[str, Any] = {"reward": config.reward, "optim": config.optim, "generation": config.generation}
        groups |= {"rollout": config.rollout}
        algorithm = self.kind(config.model.model_copy(update=model), **groups, **keywords)
        algorithm.fix_date(config.run.date)
        algorithm.limit_rows(config.data.max_length)
        return algorithm

    def take_task_models(self, strategy: MegatronStrategy) -> None:
        """Built-in models are kept in the run folder, so their weights are made only once it is open."""
        if BUILT_IN in (self.config.model.path, getattr(self.config.algorithm, "teacher", None)):
            self.algorithm = self._algorithm(strategy.folder.path / "task", True, strategy.world.from_first)

    def data(self, train: GivenRows = None, evaluation: GivenRows = None) -> DataModule:
        spare = self.task.eval() if self.task else ()
        return DataModule(train, evaluation, self.config.batch.size, spare_prompts=spare, settings=self.config.data)

    def trainer(self, checkpoint: Checkpoint | None = None) -> Trainer:
        config, layout, limits = self.config, self.layout, self.config.trainer
        sizes: dict[str, Any] = {"sequence": layout.sequence} if self._chooses_layout else asdict(layout)
        strategy = MegatronStrategy(
            **sizes,
            max_tokens=config.batch.max_tokens,
            run=config.run,
            task=config.task,
            logger=config.logger,
            checkpoint=checkpoint,
        )
        callbacks: list[Any] = [LogCompletions(config.completions)]
        trainer = Trainer(
            strategy=strategy,
            accelerator=machine.accelerator(self.machine),
            devices=self.machine.devices,
            num_nodes=self.machine.nodes,
            precision=self.machine.precision,  # type: ignore[arg-type]
            **limits.duration,
            max_time=limits.max_time,
            callbacks=callbacks + ([WinRate(settings=config.judge)] if config.judge else []),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_autolog_hparams=False,
        )
        if config.model.attention == "flash":
            config.model.use_flash(
                strategy.root_device, strategy.dtype, self.algorithm.pretrained.architecture.head_size
            )
        return trainer

    def plan(self) -> None:
        os.environ["RANK"] = "0"
        console.calm()
        config, statistics, rows, steps = self.config, DatasetStatistics(), list[Any](), self.config.trainer.max_steps
        self.algorithm.check_training()
        if config.judge:
            WinRate(settings=config.judge)
        sample = self.task.sample(self.kind.answers) if self.task and not config.data.train else None
        if config.data.train or sample:
            data = self.data(sample)
            data.resolve(self.algorithm, training=True, judged=bool(config.judge))
            data.statistics, rows = data.load(self.algorithm, judged=bool(config.judge))
            statistics, steps = data.statistics, data.steps(**config.trainer.duration)
            self._check_run_folder(data)
        if config.judge and (config.data.train or sample) and all(row.prompt is None for row in rows):
            raise UserError(f"a win rate needs completions, and {self.kind.__name__} gives none on this data")
        if self.algorithm.pretrained.has_local_weights:
            _ = self.algorithm.pretrained.tensors  # which checks their names and shapes
        estimate = self._estimate(statistics, sum(row.prompt is not None for row in rows))
        summary.show(estimate, statistics.size, steps, config.run.most_checkpoints(steps))

    def _check_run_folder(self, data: DataModule) -> None:
        """As training would, except that the weights are not hashed."""
        if self.config.run.dir:
            folder = RunFolder(Path(self.config.run.dir).expanduser())
            folder.check_ours()
            if stored := StoredRun.to_resume(folder.path):
                check_same(stored.identity, identity(self.algorithm, data, self.config.run), folder)

    def _estimate(self, statistics: DatasetStatistics, decodes: int = 0) -> Estimate:
        config = self.config
        lengths = statistics.lengths or assumed_lengths(self.algorithm, config.data.max_length)
        rows = min(config.batch.size, statistics.size or config.batch.size)
        given = Estimate(self.algorithm, self.machine, self.layout, lengths, rows, config.batch.max_tokens, decodes)
        return layouts.best(given, self._chooses_layout)


def run(
    values: Mapping[str, Any],
    records: GivenRows = None,
    held_out: GivenRows = None,
    checkpoint: Checkpoint | None = None,
) -> Algorithm:
    """Train; or with `trainer.max_steps=0`, evaluate the model or a `checkpoint` of it."""
    job = Job(values)
    config, trainer, data = job.config, job.trainer(checkpoint), job.data(records, held_out)
    task = job.task if config.trainer.max_steps != 0 and not data.has_training_rows else None
    if config.trainer.max_steps != 0:
        if not (data.has_training_rows or task):
            raise UserError("data.train is required: add data.train=FILE, or choose a task")
        job.algorithm.check_training()
    records = task.sample(job.kind.answers) if task else None
    strategy = cast(MegatronStrategy, trainer.strategy)
    with strategy.running(job.kind.__name__.lower()):
        job.take_task_models(strategy)
        if task and not records and strategy.is_global_zero:  # the rank that reads the data
            records = task.generate(strategy.folder.path / "task", job.algorithm, strategy.root_device)
        trainer.fit(job.algorithm, job.data(records, held_out) if task else data)
    return job.algorithm
