"""Callbacks that look at the policy's completions to the evaluation prompts."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytorch_lightning import Callback
from pytorch_lightning.loggers import TensorBoardLogger, WandbLogger

from nemo_rl import console, storage
from nemo_rl.errors import UserError
from nemo_rl.rollout.rewards.arguments import Sample
from nemo_rl.rollout.rewards.judges import Judge, JudgeSettings, Verdict
from nemo_rl.run.evaluation import Evaluation
from nemo_rl.run.settings import CompletionSettings

_Z = 1.959964  # for 95%


class Observer(Callback):
    """Runs before the first step, after the last, and `every` so many: by default `run.eval_every`."""

    group: str  # of its settings on the command line
    settings: Any

    def begin(self, start: Evaluation, resuming: bool) -> None:
        """Called on every rank while the policy still has its starting weights."""

    def observe(self, step: int, evaluation: Evaluation) -> dict[str, float]:
        """Called on every rank. Gives metrics for the step."""
        raise NotImplementedError


class LogCompletions(Observer):
    """Writes every completion to `completions/`, and shows the first `rows` on the console and in the loggers."""

    group = "completions"

    def __init__(self, settings: CompletionSettings | None = None, **keywords: Any) -> None:
        self.settings = CompletionSettings.parse(settings or keywords, self.group)

    def observe(self, step: int, evaluation: Evaluation) -> dict[str, float]:
        rows, algorithm = evaluation.completions(), evaluation.algorithm
        if not (rows and console.is_rank_zero()):
            return {}
        evaluation.strategy.folder.write_table("completions", step, rows)
        if rows := [{k: x for k, x in row.items() if k != "messages"} for row in rows[: self.settings.rows]]:
            console.show_table(f"Samples at step {step}", rows)
            cells = [[console.cell(value) for value in row.values()] for row in rows]
            for logger in algorithm.trainer.loggers:
                if isinstance(logger, WandbLogger):
                    logger.log_text("samples", columns=list(rows[0]), data=cells, step=step)
                elif isinstance(logger, TensorBoardLogger):  # indented, so that Markdown leaves the text alone
                    logger.experiment.add_text("samples", "\n".join("    " + " | ".join(row) for row in cells), step)
        return {}


class WinRate(Observer):
    """How often a judge prefers the policy's completion to the starting model's. The keywords are `judge.*`."""

    group = "judge"

    def __init__(
        self, fn: Callable[..., Any] | str | None = None, settings: JudgeSettings | None = None, **keywords: Any
    ) -> None:
        self.settings = JudgeSettings.parse(settings or {"fn": fn, **keywords}, self.group)
        if not self.settings:
            raise UserError("a win rate needs a judge: set judge.fn, judge.model or judge.url")
        self.judge = Judge.of(self.settings)

    def begin(self, start: Evaluation, resuming: bool) -> None:
        algorithm, strategy = start.algorithm, start.strategy
        if not start.prompted:
            raise UserError(f"a win rate needs completions, and {type(algorithm).__name__} gives none on this data")
        if not (algorithm.run.steps or strategy.checkpoint):
            raise UserError("a win rate compares with a run's starting model, so evaluate checkpoint=RUN_FOLDER")
        self.judge.load(algorithm.run)
        strategy.world.barrier()  # which waits for as long as a download takes
        about = [[row.prompt_ids.tolist() for row in start.prompted], algorithm.generation.evaluation.model_dump()]  # type: ignore[union-attr]
        key, path = hashlib.sha256(json.dumps(about).encode()).hexdigest(), strategy.folder.path / "baseline.json"
        stored: dict[str, Any] = strategy.world.from_first(
            lambda: json.loads(path.read_bytes()) if resuming and path.exists() else {}
        )
        if stored.get("key") != key:
            stored = {"key": key, "replies": [[sample.output, sample.tokens] for sample in start.rollouts.samples]}
            strategy.world.from_first(lambda: storage.write_text(path, json.dumps(stored)))
        self._baseline = [
            Sample(row, output, tokens) for row, (output, tokens) in zip(start.prompted, stored["replies"], strict=True)
        ]
        if not resuming:
            self._try_out(start)

    def _try_out(self, start: Evaluation) -> None:
        """Later a failure is only counted, so that it cannot end the run. One that is certain should, now."""
        others = self._baseline[1:] + self._baseline[:1]
        matches = [
            (own, Sample(own.row, other.output, own.ids)) for own, other in zip(self._baseline, others, strict=True)
        ]
        verdicts = self.judge.compare(start.strategy.world, matches[:4], start.algorithm.encoder.tokenizer)
        if all(isinstance(verdict, str) for verdict in verdicts):
            raise UserError(f"the judge gave no verdict in a trial: {verdicts[0]}")

    def observe(self, step: int, evaluation: Evaluation) -> dict[str, float]:
        algorithm, pairs = evaluation.algorithm, list(zip(evaluation.rollouts.samples, self._baseline, strict=True))
        differing = [number for number, (ours, theirs) in enumerate(pairs) if ours.output != theirs.output]
        matches = [match for number in differing for match in (pairs[number], pairs[number][::-1])]
        verdicts = self.judge.compare(algorithm.run.ranks, matches, algorithm.encoder.tokenizer) if matches else []
        outcomes = ["tie"] * len(pairs)
        for place, number in enumerate(differing):
            outcomes[number] = outcome(*verdicts[2 * place : 2 * place + 2])
        if cause := next((verdict for verdict in verdicts if isinstance(verdict, str)), None):
            console.say(f"warning: no verdict on {outcomes.count('failure')} of {len(pairs)} prompts: {cause}")
        if console.is_rank_zero():
            rows = [
                {"prompt": ours.row.prompt, "output": ours.output, "baseline": theirs.output, "outcome": result}
                for (ours, theirs), result in zip(pairs, outcomes, strict=True)
            ]
            evaluation.strategy.folder.write_table("verdicts", step, rows)
        lengths = np.mean([[len(sample.ids) for sample in pair] for pair in pairs], 0).tolist()
        return tally(outcomes) | dict(zip(("eval/length", "eval/baseline_length"), lengths, strict=True))


def outcome(ours_first: Verdict, ours_second: Verdict) -> str:
    """A judge that changes its mind with the order has called a tie."""
    if isinstance(ours_first, str) or isinstance(ours_second, str):
        return "failure"
    return "win" if ours_second > ours_first else "loss" if ours_second < ours_first else "tie"


def tally(outcomes: Sequence[str]) -> dict[str, float]:
    """A tie is half a win, and a failure is left out. The interval is Wilson's."""
    counts = Counter(outcomes)
    names = {"wins": "win", "losses": "loss", "ties": "tie", "judge_failures": "failure"}
    metrics: dict[str, float] = {name: counts[key] for name, key in names.items()}
    if judged := len(outcomes) - counts["failure"]:
        rate, pull = (counts["win"] + counts["tie"] / 2) / judged, _Z**2 / judged
        reach = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
        low, high = ((rate + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
        metrics |= {"win_rate": rate, "win_rate_low": max(0.0, low), "win_rate_high": min(1.0, high)}
    return {f"eval/{name}": value for name, value in metrics.items()}
