"""What rank 0 shows and records: progress, tables, `metrics.jsonl` and the loggers."""

import sys
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import TensorBoardLogger, WandbLogger
from tqdm import tqdm

from nemo_rl import console
from nemo_rl.lightning.folder import RunFolder

_TABLE_ROWS = 8
_DETAILS = ("eval/reward/", "eval/length_max")  # recorded, but not printed
_LOG_FILE_SECONDS = 30  # between progress lines, where the console is not a terminal


class Report:
    def __init__(self, trainer: Trainer, folder: RunFolder, step: int, steps: int) -> None:
        self._trainer, self._folder = trainer, folder
        self._terminal = sys.stderr.isatty()
        hidden = not console.speaking() or step >= steps
        interval = 0.2 if self._terminal else _LOG_FILE_SECONDS
        self._bar = tqdm(
            total=steps,
            initial=step,
            unit="step",
            disable=hidden,
            mininterval=interval,
            maxinterval=1e9,
            miniters=1,
            file=sys.stderr if self._terminal else _Lines(),
            dynamic_ncols=self._terminal,
            smoothing=0.1,
        )

    def step(self, step: int, metrics: Mapping[str, float], completions: list[dict[str, Any]]) -> None:
        if not console.speaking():
            return
        if completions:
            self._folder.write_completions(step, completions)
        self._folder.append(step, metrics)
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(metrics), step)
        if step:
            shown = {"loss": "train/loss", "reward": "rollout/reward"}
            postfix = {name: console.cell(metrics[key]) for name, key in shown.items() if key in metrics}
            self._bar.set_postfix(postfix | {"tokens/s": f"{metrics['train/tokens_per_second']:.0f}"}, refresh=False)
            self._bar.update()
        if evaluated := {name: value for name, value in metrics.items() if name.startswith("eval/")}:
            self._evaluation(step, evaluated, completions[:_TABLE_ROWS])

    def _evaluation(self, step: int, metrics: Mapping[str, float], rows: list[dict[str, Any]]) -> None:
        if rows:
            console.show_table(f"Samples at step {step}", rows)
            cells = [[console.cell(value) for value in row.values()] for row in rows]
            for logger in self._trainer.loggers:
                if isinstance(logger, WandbLogger):
                    logger.log_text("samples", columns=list(rows[0]), data=cells, step=step)
                elif isinstance(logger, TensorBoardLogger):  # indented, so that Markdown leaves the text alone
                    logger.experiment.add_text("samples", "\n".join("    " + " | ".join(row) for row in cells), step)
        shown = [name for name in metrics if not name.startswith(_DETAILS)]
        console.say(f"step {step}: " + "  ".join(f"{name}={console.cell(metrics[name])}" for name in shown))

    def close(self) -> None:
        self._bar.close()


class _Lines:
    """Turns a bar that redraws itself into plain lines, for a log file."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Each line is flushed as it is written."""
