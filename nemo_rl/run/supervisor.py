"""The life of a run around its steps: resuming, evaluating, reporting, saving, stopping and exporting."""

import math
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from nemo_rl import console, errors
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.errors import SharedError, UserError
from nemo_rl.launch import machine, signals
from nemo_rl.launch.machine import GIB
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.export import export, exported_step
from nemo_rl.models.export_contents import ExportOptions
from nemo_rl.page import write_page
from nemo_rl.planning.speed import utilization
from nemo_rl.run import checkpoints, health, lightning
from nemo_rl.run.callbacks import LogCompletions, Observer
from nemo_rl.run.claim import claim
from nemo_rl.run.datamodule import DataModule
from nemo_rl.run.evaluation import Evaluation
from nemo_rl.run.identity import contents, remedies, resolved_settings
from nemo_rl.run.loggers import make_loggers
from nemo_rl.run.open_run import OpenRun
from nemo_rl.run.progress import ProgressLog
from nemo_rl.run.saving import Saver
from nemo_rl.run.sizing import size_run
from nemo_rl.settings import suggest

_FAILED_SAVE = "a failed save"


class Supervisor(Callback):
    def __init__(self, strategy: OpenRun, trainer: Trainer, algorithm: Algorithm, max_seconds: float | None) -> None:
        self._trainer, self._algorithm, self._max_seconds = trainer, algorithm, max_seconds
        self._strategy = strategy
        self._saved, self._saved_at = 0, time.monotonic()  # the step of the last checkpoint, and its time
        self._tried = 0  # the step of the last attempt to save
        self._run: dict[str, Any] = {}  # its id, identity and best step, once the folder is ours
        self._metrics: dict[str, float] = {}  # of the last step, without those of its evaluation
        self._progress: ProgressLog | None = None
        self._failure, self._saver = threading.Lock(), Saver(strategy, algorithm)

    @classmethod
    def attach(cls, strategy: OpenRun, trainer: Any, module: LightningModule) -> Self:
        """Make a supervisor the trainer's first callback."""
        if not isinstance(module, Algorithm) or trainer.state.fn != "fit":
            raise UserError("MegatronStrategy can only fit a nemo_rl.Algorithm")
        max_seconds = lightning.take_over(trainer)
        others = [callback for callback in trainer.callbacks if not isinstance(callback, cls)]
        if not any(isinstance(callback, LogCompletions) for callback in others):
            others.insert(0, LogCompletions())
        trainer.callbacks = [supervisor := cls(strategy, trainer, module, max_seconds), *others]
        return supervisor

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """If the run fails, what it has trained is saved, and its record and its report get the cause."""
        errors.recorders[:] = [self._record_failure]
        try:
            yield
        except Exception as error:
            with suppress(Exception):  # the first cause is the one to show
                self._saver.wait()
            if self._strategy.world.size == 1 or isinstance(error, SharedError):
                self._rescue()
            if self._strategy.world.size == 1:  # otherwise that is done when the ranks have agreed on the first cause
                errors.record_failure(errors.explain(error))
                errors.recorders.clear()
            raise
        errors.recorders.clear()

    def _rescue(self) -> None:
        if self._trainer.global_step <= max(self._saved, self._tried) or not self._algorithm.abandon_step():
            return
        with suppress(Exception):  # the first cause is the one to show
            self._save()
            console.say(f"Saved step {self._saved} before stopping.")
            self._strategy.world.barrier()

    def _record_failure(self, cause: str) -> None:
        if self._run and console.is_rank_zero() and self._failure.acquire(blocking=False):
            folder = self._strategy.folder
            earlier = (folder.read_record() or {}).get("may_change", ())
            may_change = remedies(cause, self._run["identity"]).union(earlier)
            folder.amend_record(error=cause, may_change=sorted(may_change), warnings=self._warnings)
            write_page([folder.path], folder.path / "report.html")

    @property
    def _warnings(self) -> list[str]:
        return list(self._algorithm.state["warnings"].values())

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not isinstance(trainer.datamodule, DataModule):
            raise UserError("fit needs a nemo_rl.DataModule")
        self._data, algorithm = trainer.datamodule, self._algorithm
        self._steps, strategy = self._data.total_steps, self._strategy
        sizing = strategy.world.from_first(lambda: size_run(strategy, algorithm, self._data)) if self._steps else None
        if sizing:
            strategy.adopt(sizing.layout, sizing.memory)
        algorithm.join(strategy.context(self._steps, self._data.steps_per_epoch), self._data.training_data)
        self._device = machine.rated(strategy.root_device.type)
        self._observers = [callback for callback in trainer.callbacks if isinstance(callback, Observer)]
        if (statistics := self._data.statistics).size:
            stop_ids = sorted(algorithm.encoder.chat_stop_ids if statistics.any_chat else ())
            algorithm.state.update(chat=statistics.chat, stop_ids=stop_ids)
        self._saved, faults = checkpoints.newest_whole(strategy)
        hashes = contents(algorithm)
        claimed = strategy.world.from_first(lambda: claim(strategy, algorithm, self._data, self._saved, faults, hashes))
        self._run, self._finished, self._unevaluated = claimed
        if sizing and not self._finished:
            console.say(sizing.remark)
        if self._strategy.logger and not self._finished:
            settings = resolved_settings(strategy, algorithm, self._data)
            trainer.loggers = make_loggers(
                self._strategy.logger, strategy.folder, self._run["id"], self._last_logged_step(), settings
            )

    def _last_logged_step(self) -> int:
        """At the start of a run. A step that was saved before its evaluation is logged again with it."""
        return self._saved if self._unevaluated is None else self._saved - 1

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        step = self._saved
        if not self._finished:
            self._see_start()
        if step:
            checkpoints.restore(self._algorithm, Checkpoint(self._strategy.folder.checkpoint(step)))
        lightning.start_at(trainer, step, self._steps, self._data.steps_per_epoch)
        self._progress = ProgressLog(trainer, self._strategy.folder, self._last_logged_step(), self._steps)
        if not step:
            if evaluated := self._strategy.checkpoint:
                checkpoints.load(self._strategy, self._algorithm, evaluated)
            self._conclude(evaluated.step if evaluated else 0, {}, edge=True)
        elif self._unevaluated is not None:
            self._conclude(step, self._unevaluated, edge=step >= self._steps)
        signals.training.set()

    def _see_start(self) -> None:
        """Take what evaluations need of the starting model, before a checkpoint replaces its weights."""
        rows = self._data.eval_rows
        episodes = [replace(episode, row=-1 - number) for number, row in enumerate(rows) for episode in row.episodes]
        self._held_out = self._algorithm.experience(episodes) if episodes else None
        start = Evaluation(self._strategy, self._algorithm, rows, self._held_out)
        if rows and self._steps:
            self._algorithm.calibrate()
        for observer in self._observers:
            observer.begin(start, resuming=bool(self._saved))
        self._strategy.stopwatch.read()

    def _seed_globals(self, step: int, evaluating: bool = False) -> None:
        """So that a reward function which uses a global generator draws the same after a resume."""
        key = [self._strategy.run.seed, step, self._strategy.world.rank, int(evaluating)]
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._seed_globals(trainer.global_step + 1)
        self._began = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, _: LightningModule, outputs: Any, *__: Any) -> None:
        step, run = trainer.global_step, self._strategy.run
        metrics = {**outputs, **self._strategy.stopwatch.read(), "time/step": time.perf_counter() - self._began}
        self._metrics = metrics | {"train/tokens_per_second": metrics["train/tokens"] / metrics["time/step"]}
        self._metrics |= utilization(self._algorithm, metrics, self._device)
        self._metrics["memory/peak_gib"] = self._strategy.take_peak_bytes() / GIB
        health.watch_loss(self._algorithm, metrics["train/loss"])
        if (log := self._algorithm.take_rollout_log()) and console.is_rank_zero() and (lines := log.lines()):
            self._strategy.folder.write_table("rollouts", step, lines)
        last = step == self._steps
        skipped = metrics["train/skipped"] and not metrics["train/updates"]  # such weights may be beyond help
        if last or (run.save_every and step % run.save_every == 0 and not skipped):
            self._save(wait=last)  # first, since an evaluation can fail in ways that leave no chance to
        self._conclude(step, dict(self._metrics), edge=last)
        # Asked for after the evaluation, so that a signal which comes during it is not left for another step.
        requests = self._requests()
        stops = requests & signals.EXIT_CODES.keys()
        if (stops or ("run.save_minutes" in requests and not skipped)) and self._saved < step:
            self._save(wait=bool(stops))
        if stops or _FAILED_SAVE in requests:
            self._saver.wait()
        if stops and not last:
            cause = max(stops, key=signals.EXIT_CODES.__getitem__)
            self._strategy.exit_after_run(signals.EXIT_CODES[cause])
            lightning.stop(trainer)
            console.say(
                f"Stopped by {cause}, and saved at step {step}. The same command with "
                f"run.dir={self._strategy.folder.path} resumes."
            )

    def _conclude(self, step: int, metrics: dict[str, float], edge: bool) -> None:
        """Evaluate what is due, which at an `edge` of the run is all, keep the best step, and record the metrics."""

        def due(every: int | None = None) -> bool:
            every = self._strategy.run.eval_every if every is None else every
            return bool(self._data.eval_rows) and (edge or bool(every and step % every == 0))

        observers = [observer for observer in self._observers if due(observer.settings.every)]
        began = time.perf_counter()
        if due() or observers or (edge and step):
            metrics |= self._algorithm.calibrate()
        if due() or observers:
            self._seed_globals(step, evaluating=True)
            evaluation = Evaluation(self._strategy, self._algorithm, self._data.eval_rows, self._held_out)
            metrics |= evaluation.metrics() if due() else {}
            for observer in observers:
                metrics |= observer.observe(step, evaluation)
            generation = self._strategy.stopwatch.read().get("time/generation", 0.0)
            metrics |= {"time/eval": time.perf_counter() - began, "time/eval_generation": generation}
        self._trainer.callback_metrics.update({name: torch.tensor(x, device="cpu") for name, x in metrics.items()})
        if "train/loss" in metrics and self._improves(step, metrics):
            if self._saved < step:
                self._save(wait=False)
            else:
                self._saver.wait()
                self._strategy.world.from_first(lambda: checkpoints.amend(self._strategy, step, self._run))
        if metrics and self._progress:
            self._progress.step(step, metrics, self._warnings)

    def _improves(self, step: int, metrics: dict[str, float]) -> bool:
        name, best = self._strategy.run.best, self._run["best"]
        if name and step == 1 and name not in self._trainer.callback_metrics:
            raise SharedError(
                f"run.best={name} is not a metric of this run. {suggest(name, self._trainer.callback_metrics)}"
            )
        if name not in metrics:
            return False
        value = self._strategy.world.from_first(lambda: metrics[name])  # timings differ between ranks
        sign = self._strategy.run.best_sign
        if not math.isfinite(value) or (best and best["metric"] == name and sign * value <= sign * best["value"]):
            return False
        self._run["best"] = {"metric": name, "value": value, "step": step}
        return True

    def _requests(self) -> set[str]:
        """Every rank's reasons to save or stop."""
        now, minutes = time.monotonic(), self._strategy.run.save_minutes
        mine = set(signals.received)
        if self._max_seconds is not None and now - self._strategy.started >= self._max_seconds:
            mine.add("trainer.max_time")
        if minutes and now - self._saved_at >= 60 * minutes:
            mine.add("run.save_minutes")
        if self._saver.has_failed:
            mine.add(_FAILED_SAVE)
        return set().union(*self._strategy.world.gather(mine))

    def _save(self, wait: bool = True) -> None:
        self._tried = step = self._trainer.global_step
        if health.has_diverged(self._algorithm):
            going_on = f"goes on from step {self._saved}" if self._saved else "starts again"
            raise SharedError(
                f"the run has diverged: the weights of step {step} give no usable output, and are not saved. "
                f"Lower optim.lr, and the same command {going_on}."
            )
        self._algorithm.calibrate()
        self._saver.start(step, self._run, self._metrics, hurried=wait)
        if wait:
            self._saver.wait()
        self._saved, self._saved_at = step, time.monotonic()
        self._strategy.stopwatch.read()  # which belongs to no step

    def on_exception(self, *_: Any) -> None:
        if self._progress:  # or the bar would print its last line whenever it is collected
            self._progress.close()

    def on_fit_end(self, trainer: Trainer, _: LightningModule) -> None:
        self.on_exception()
        if trainer.global_step > self._saved:  # another callback ended the run
            self._save()
        self._saver.wait()
        if self._saved and not self._strategy.exit_code:
            self._algorithm.check_learned()
            self._export()
        if not self._strategy.exit_code:
            self._strategy.world.from_first(self._write_page)

    def _write_page(self) -> None:
        folder, page = self._strategy.folder, self._strategy.folder.path / "report.html"
        if (folder.read_record() or {}).get("error") or not self._finished or not page.exists():
            try:
                folder.amend_record(error=None, warnings=self._warnings)
                write_page([folder.path], page)
            except Exception as error:  # the run itself is whole
                console.say(f"warning: no report was written: {error}")

    def _export(self) -> None:
        folder, world = self._strategy.folder, self._strategy.world
        checkpoint = Checkpoint(folder.checkpoint(self._saved))
        if not checkpoint.state["updates"]["policy"]:
            raise UserError(
                "no step made an update, so there is nothing to export: see train/episodes and train/skipped"
            )
        if world.from_first(lambda: exported_step(folder.export)) != self._saved:
            remark = export(
                checkpoint, lambda: self._algorithm.pretrained, folder.export, ExportOptions(), world.map, world.size
            )
            console.say(f"Exported step {self._saved} to {folder.export}{remark}")
