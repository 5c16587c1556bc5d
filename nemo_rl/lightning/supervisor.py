"""The life of a run around its steps: resuming, evaluating, reporting, saving, stopping and exporting."""

import math
import random
import secrets
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import yaml
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint, ModelSummary, ProgressBar, Timer

from nemo_rl import console, storage
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.evaluation import Evaluation
from nemo_rl.errors import UserError
from nemo_rl.lightning import checkpoints, machine, signals
from nemo_rl.lightning.callbacks import LogCompletions, Observer
from nemo_rl.lightning.datamodule import DataModule
from nemo_rl.lightning.identity import check_same, identity, resolved_settings
from nemo_rl.lightning.loggers import make_loggers
from nemo_rl.lightning.progress import Progress
from nemo_rl.lightning.stored import record_as_own
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.export import export, exported_step
from nemo_rl.page import write_page
from nemo_rl.planning import layouts
from nemo_rl.planning.memory import Estimate, Layout, Machine
from nemo_rl.settings import suggest


class Supervisor(Callback):
    def __init__(self, trainer: Trainer, algorithm: Algorithm, max_seconds: float | None) -> None:
        self._trainer, self._algorithm, self._max_seconds = trainer, algorithm, max_seconds
        self._host: Any = trainer.strategy
        self._saved_at = time.monotonic()

    @classmethod
    def attach(cls, trainer: Any, module: LightningModule) -> None:
        """Take the place of Lightning's checkpoints, progress bar, timer and signal handlers."""
        if not isinstance(module, Algorithm) or trainer.state.fn != "fit":
            raise UserError("MegatronStrategy can only fit a nemo_rl.Algorithm")
        if trainer.limit_train_batches != 1.0 or isinstance(trainer.limit_train_batches, int):
            raise UserError("limit_train_batches and fast_dev_run are not supported: use max_steps")
        if any(saver.monitor or saver.dirpath or saver.filename for saver in trainer.checkpoint_callbacks):
            raise UserError("ModelCheckpoint cannot save a sharded model: use run.dir, run.save_every and run.best")
        limits = [timer.time_remaining() for timer in trainer.callbacks if isinstance(timer, Timer)]
        replaced = (ModelCheckpoint, ModelSummary, ProgressBar, Timer, cls)
        others = [callback for callback in trainer.callbacks if not isinstance(callback, replaced)]
        if not any(isinstance(callback, LogCompletions) for callback in others):
            others.insert(0, LogCompletions())
        trainer.callbacks = [cls(trainer, module, limits[0] if limits else None), *others]
        # Its SIGTERM handler starts a collective, which hangs ranks that are in another.
        trainer._signal_connector.register_signal_handlers = lambda: None

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not isinstance(trainer.datamodule, DataModule):
            raise UserError("fit needs a nemo_rl.DataModule")
        self._data = trainer.datamodule
        self._observers = [callback for callback in trainer.callbacks if isinstance(callback, Observer)]
        if self._data.facts.size:
            self._algorithm.state["chat"] = self._data.facts.chat
            codec = self._algorithm.codec
            self._algorithm.state["stop_ids"] = sorted(codec.chat_stop_ids if self._data.facts.any_chat else ())
        self._run, self._saved = self._host.topology.from_first(self._claim)
        if self._host.logger and self._saved < max(1, self._host.steps):
            trainer.loggers = make_loggers(self._host.logger, self._host.folder, self._run["id"], self._saved)

    def _claim(self) -> tuple[dict[str, Any], int]:
        """Check that the folder is new or this run's own. Returns the run's record, and the step to go on from."""
        folder, steps = self._host.folder, self._host.steps
        if not steps and (folder.metrics.exists() or folder.steps()):
            raise UserError(f"run.dir={folder.path} already holds results. Choose another for this evaluation.")
        step = max(folder.steps(), default=0)
        stored = Checkpoint(folder.checkpoint(step)).state["run"] if step else folder.recorded()
        current = identity(self._algorithm, self._data)
        if stored:
            check_same(stored["identity"], current, folder.path)
        run = {"id": secrets.token_hex(8), "best": None} | (stored or {}) | {"identity": current}
        if step and step >= steps:
            console.say(f"{folder.path} is finished, at step {step}. A larger trainer.max_steps continues it.")
            return run, step
        folder.rewind(step or -1)
        folder.record(run | {"best": None})
        settings = resolved_settings(self._algorithm, self._data)
        storage.write_text(folder.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
        record_as_own(folder.path, settings)
        start = (
            f"resuming from step {step}" if step else "no checkpoint yet, so starting again" if stored else "new run"
        )
        layout, rows = self._host.topology, self._data.facts.size
        console.say(
            f"{type(self._algorithm).__name__} in {folder.path}: {start}. {steps} steps on {rows} rows; "
            f"{layout.device.type}, {self._trainer.precision}, tensor {layout.tensor.size} x pipeline "
            f"{layout.pipeline.size} x data {layout.data.size}."
        )
        if steps and (warning := layouts.warning(self._estimate())):
            console.say(warning)
        return run, step

    def _estimate(self) -> Estimate:
        host, data, algorithm = self._host, self._data, self._algorithm
        kind, devices = host.root_device.type, self._trainer.num_devices
        where = Machine(kind, devices, host.num_nodes, self._trainer.precision, machine.memory(kind, devices))
        layout = Layout(**host.parallel.model_dump(), recompute=algorithm.model_settings.recompute)
        rows, decodes = min(data.batch_size, data.facts.size), sum(row.prompt is not None for row in data.eval_rows)
        return Estimate(algorithm, where, layout, data.facts.lengths, rows, host.max_tokens, decodes)

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        step, loop = self._saved, trainer.fit_loop
        self._see_start()
        if step:
            checkpoints.restore(self._algorithm, Checkpoint(self._host.folder.checkpoint(step)))
        loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
        loop.epoch_loop._batches_that_stepped = step
        epochs: Any = loop.epoch_progress.current
        epochs.ready = epochs.started = epochs.processed = epochs.completed = step // max(1, self._data.steps_per_epoch)
        loop.epoch_loop.max_steps = self._host.steps
        self._progress = Progress(trainer, self._host.folder, step, self._host.steps)
        if not step:
            if evaluated := self._host.checkpoint:
                checkpoints.load(self._algorithm, evaluated)
            self._seed_globals(0)
            self._conclude(evaluated.step if evaluated else 0, {}, edge=True)
        signals.training.set()

    def _see_start(self) -> None:
        """Take what evaluations need of the starting model, before a checkpoint replaces its weights."""
        if self._saved and self._saved >= self._host.steps:
            return
        rows = self._data.eval_rows
        episodes = [replace(episode, row=-1 - number) for number, row in enumerate(rows) for episode in row.episodes]
        self._held_out = self._algorithm.experience(episodes) if episodes else None
        start = Evaluation(self._algorithm, rows, self._held_out)
        if rows and self._host.steps:
            self._algorithm.calibrate()
        for observer in self._observers:
            observer.begin(start, resuming=bool(self._saved))
        self._host.stopwatch.read()

    def _seed_globals(self, step: int) -> None:
        """So that a reward function which uses a global generator draws the same after a resume."""
        seed = int(np.random.SeedSequence([self._host.seed, step, self._host.global_rank]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._seed_globals(trainer.global_step + 1)
        self._began = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, _: LightningModule, outputs: Any, *__: Any) -> None:
        step, run = trainer.global_step, self._host.run
        metrics = {**outputs, **self._host.stopwatch.read(), "time/step": time.perf_counter() - self._began}
        metrics["train/tokens_per_second"] = metrics["train/tokens"] / metrics["time/step"]
        last = step == self._host.steps
        improved = self._conclude(step, metrics, edge=last)
        # Asked for after the evaluation, so that a signal which comes during it is not left for another step.
        requests = self._requests()
        stops = requests & signals.EXIT_CODES.keys()
        if requests or improved or last or (run.save_every and step % run.save_every == 0):
            self._save()
        if stops and not last:
            cause = max(stops, key=signals.EXIT_CODES.__getitem__)
            self._host.exit_code, trainer.should_stop = signals.EXIT_CODES[cause], True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
            console.say(
                f"Stopped by {cause}, and saved at step {step}. The same command with "
                f"run.dir={self._host.folder.path} resumes."
            )

    def _conclude(self, step: int, metrics: dict[str, float], edge: bool) -> bool:
        """Evaluate what is due, which at an `edge` of the run is all, and record the step. True for the best so far."""

        def due(every: int | None = None) -> bool:
            every = self._host.run.eval_every if every is None else every
            return bool(self._data.eval_rows) and (edge or bool(every and step % every == 0))

        observers = [observer for observer in self._observers if due(observer.settings.every)]
        began = time.perf_counter()
        if due() or observers or (edge and step):
            metrics |= self._algorithm.calibrate()
        if due() or observers:
            evaluation = Evaluation(self._algorithm, self._data.eval_rows, self._held_out)
            metrics |= evaluation.metrics() if due() else {}
            for observer in observers:
                metrics |= observer.observe(step, evaluation)
            generation = self._host.stopwatch.read().get("time/generation", 0.0)
            metrics |= {"time/eval": time.perf_counter() - began, "time/eval_generation": generation}
        if metrics:
            self._progress.step(step, metrics)
        self._trainer.callback_metrics.update({name: torch.tensor(x, device="cpu") for name, x in metrics.items()})
        return "train/loss" in metrics and self._improves(step, metrics)

    def _improves(self, step: int, metrics: dict[str, float]) -> bool:
        name, best = self._host.run.best, self._run["best"]
        if name and step == 1 and name not in self._trainer.callback_metrics:
            raise UserError(
                f"run.best={name} is not a metric of this run. {suggest(name, self._trainer.callback_metrics)}"
            )
        if name not in metrics:
            return False
        value = self._host.topology.from_first(lambda: metrics[name])  # timings differ between ranks
        sign = 1 if self._host.run.best_mode == "max" else -1
        if not math.isfinite(value) or (best and best["metric"] == name and sign * value <= sign * best["value"]):
            return False
        self._run["best"] = {"metric": name, "value": value, "step": step}
        return True

    def _requests(self) -> set[str]:
        """Every rank's reasons to save or stop."""
        now, minutes = time.monotonic(), self._host.run.save_minutes
        mine = set(signals.received)
        if self._max_seconds is not None and now - self._host.started >= self._max_seconds:
            mine.add("trainer.max_time")
        if minutes and now - self._saved_at >= 60 * minutes:
            mine.add("run.save_minutes")
        return set().union(*self._host.topology.gather(mine))

    def _save(self) -> None:
        self._saved = self._trainer.global_step
        self._algorithm.calibrate()
        checkpoints.save(self._algorithm, self._saved, self._run)
        self._saved_at = time.monotonic()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "_progress"):  # or the bar would print its last line whenever it is collected
            self._progress.close()

    def on_fit_end(self, trainer: Trainer, _: LightningModule) -> None:
        self._progress.close()
        if trainer.global_step > self._saved:  # another callback ended the run
            self._save()
        if self._saved and not self._host.exit_code:
            self._host.topology.from_first(self._export)
        if not self._host.exit_code:
            self._host.topology.from_first(self._write_page)

    def _write_page(self) -> None:
        folder, page = self._host.folder, self._host.folder.path / "report.html"
        if not page.exists() or page.stat().st_mtime_ns <= folder.metrics.stat().st_mtime_ns:
            try:
                write_page([folder.path], page)
            except Exception as error:  # the run itself is whole
                console.say(f"warning: no report was written: {error}")

    def _export(self) -> None:
        folder = self._host.folder
        checkpoint = Checkpoint(folder.checkpoint(self._saved))
        if not checkpoint.state["updates"]["policy"]:
            raise UserError(
                "no step made an update, so there is nothing to export: see train/episodes and train/skipped"
            )
        if exported_step(folder.export) != self._saved:
            export(checkpoint, self._algorithm.source, folder.export)
            console.say(f"Exported step {self._saved} to {folder.export}")
