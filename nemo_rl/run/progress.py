"""What rank 0 shows and records of each step: the progress bar, `metrics.jsonl` and the loggers."""

import sys
from collections.abc import Mapping

from pytorch_lightning import Trainer
from tqdm import tqdm

from nemo_rl import console
from nemo_rl.run.folder import RunFolder

_DETAILS = ("eval/reward/", "eval/length_max")  # recorded, but not printed
_LOG_FILE_SECONDS = 30  # between progress lines, where the console is not a terminal


class ProgressLog:
    def __init__(self, trainer: Trainer, folder: RunFolder, step: int, steps: int) -> None:
        self._trainer, self._folder = trainer, folder
        self._warnings: list[str] = []
        self._terminal = sys.stderr.isatty()
        hidden = not console.is_rank_zero() or step >= steps
        interval = 0.2 if self._terminal else _LOG_FILE_SECONDS
        self._bar = tqdm(
            total=steps,
            initial=step,
            unit="step",
            bar_format="step {n}/{total} |{bar}| {elapsed} so far, {remaining} left{postfix}",
            disable=hidden,
            mininterval=interval,
            maxinterval=1e9,
            miniters=1,
            file=sys.stderr if self._terminal else _Lines(),
            dynamic_ncols=self._terminal,
            smoothing=0.1,
        )

    def step(self, step: int, metrics: Mapping[str, float], warnings: list[str]) -> None:
        if not console.is_rank_zero():
            return
        self._folder.append(step, metrics)
        if warnings != self._warnings:
            self._warnings = warnings
            self._folder.amend_record(warnings=warnings)
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(metrics), step)
        if "train/loss" in metrics:
            shown = {"loss": "train/loss", "reward": "rollout/reward"}
            postfix = {name: console.cell(metrics[key]) for name, key in shown.items() if key in metrics}
            postfix["tokens/s"] = f"{metrics['train/tokens_per_second']:.0f}"
            postfix |= {"MFU": f"{metrics['train/mfu']:.0%}"} if "train/mfu" in metrics else {}
            self._bar.set_postfix(postfix, refresh=False)
            self._bar.update()
        if names := [name for name in metrics if name.startswith("eval/") and not name.startswith(_DETAILS)]:
            console.say(f"step {step}: " + "  ".join(f"{name}={console.cell(metrics[name])}" for name in names))

    def close(self) -> None:
        self._bar.close()


class _Lines:
    """Turns a bar that redraws itself into plain lines, for a log file."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Each line is flushed as it is written."""
