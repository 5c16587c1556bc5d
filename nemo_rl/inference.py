"""Using what a run made: `nemo-rl eval` and `nemo-rl generate`, on a checkpoint or an export."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from nemo_rl import console, storage
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.api import run
from nemo_rl.config import ALGORITHMS, algorithm_class
from nemo_rl.data.files import Records
from nemo_rl.data.rows import Reader, Row
from nemo_rl.errors import UserError
from nemo_rl.job import Job
from nemo_rl.lightning import checkpoints, signals
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.source import Source
from nemo_rl.settings import Location, Settings, merge

_INHERITED = ("task", "algorithm", "data", "batch", "generation", "reward", "completions", "judge")


class GenerateSettings(Settings):
    prompts: Location | None = None
    output: Location | None = None
    chat: bool | None = None


def evaluate(given: Mapping[str, Any], checkpoint: str | None) -> None:
    values, stored = _settings(given, checkpoint)
    run(merge(values, {"trainer": {"max_steps": 0}}), checkpoint=stored)


def _settings(given: Mapping[str, Any], checkpoint: str | None) -> tuple[dict[str, Any], Checkpoint | None]:
    """The given settings over those of the run: for a checkpoint, and for an export if no algorithm is named."""
    path = (given.get("model") or {}).get("path") if isinstance(given.get("model"), Mapping | None) else None
    if checkpoint:
        stored = Checkpoint.find(checkpoint)
        name, folder = stored.state["run"]["identity"]["algorithm"], stored.folder.absolute().parent.parent
        base = {"algorithm": {"_target_": name.lower(), **stored.state["head_settings"]}}
        return _over(base | _run_settings(folder) | {"model": stored.state["model"]}, given), stored
    if not (path or given.get("task")):
        raise UserError("name what to use: checkpoint=RUN_FOLDER, or model.path=EXPORT")
    if not path or "_target_" in (given.get("algorithm") or {}):
        return dict(given), None
    source = Source(str(path))
    name = "ilql" if "q_heads" in source.head_settings else "reward" if source.classifier else "sft"
    if (trained := str(source.exported.get("trained_with")).lower()) in ALGORITHMS and trained != "gkd":
        name = trained
    inherited = _run_settings(source.folder.absolute().parent) if source.exported else {}
    if inherited.pop("judge", None):
        console.say("A win rate needs the starting model: for that, use checkpoint=RUN_FOLDER.")
    return _over({"algorithm": {"_target_": name}} | inherited, given), None


def _run_settings(folder: Path) -> dict[str, Any]:
    if not ((folder / "config.yaml").exists() and (folder / "run.json").exists()):
        return {}
    saved = yaml.safe_load((folder / "config.yaml").read_bytes())
    return {group: saved[group] for group in _INHERITED if group in saved} | {"run": {"seed": saved["run"]["seed"]}}


def _over(base: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    if "generation" in base:  # so that `generation.top_k` has its effect, and not only `generation.eval.top_k`
        base["generation"] = base["generation"]["eval"]
    if "data" in base and ((given.get("data") or {}).get("eval") or base["data"]["eval"]):
        base["data"] |= {"train": [], "holdout": 0}  # which need no longer be there
    return merge(base, given)


def generate(given: Mapping[str, Any], checkpoint: str | None, options: Mapping[str, Any]) -> None:
    settings = GenerateSettings.parse(options)
    output = Path(settings.output).expanduser() if settings.output else None
    if output and not settings.prompts:
        raise UserError("output=FILE takes the replies to prompts=FILE")
    if output and (output.exists() or not output.absolute().parent.is_dir()):
        raise UserError(f"output={output} must be a new file in a folder that exists")
    values, stored = _settings(given, checkpoint)
    kind = algorithm_class((values.get("algorithm") or {}).get("_target_", "sft"))
    if kind.answers == "ranked":
        raise UserError("a reward model gives scores, not text. Use it as reward.model, or with nemo-rl eval.")
    values |= {"reward": {}, "judge": {}, "task": None, "data": given.get("data", {})}
    values |= {} if kind.steer else {"algorithm": {"_target_": "sft"}}
    with TemporaryDirectory() as scratch:
        job = Job(merge({"run": {"dir": scratch}}, merge(values, {"trainer": {"max_steps": 0}})))
        algorithm, trainer = job.algorithm, job.trainer()
        trained_on = stored.state["algorithm"].get("chat") if stored else algorithm.source.exported.get("chat")
        chat = next(bool(x) for x in (settings.chat, trained_on, algorithm.codec.templated) if x is not None)
        limits = {"max_length": algorithm.context, "reply_length": algorithm.generation.evaluation.max_new_tokens}
        columns = job.config.data.columns.model_dump(exclude_none=True)
        reader = Reader(algorithm.codec, prompts=True, columns=columns, as_chat=chat, **limits)  # type: ignore[arg-type]
        rows = reader.all(Records("prompts", [settings.prompts])) if settings.prompts else None
        host: Any = trainer.strategy
        with host.running("generate"), signals.obeying():
            algorithm.trainer = trainer
            algorithm.configure_model()
            if stored:
                checkpoints.load(algorithm, stored)
            _converse(algorithm, reader) if rows is None else _answer(algorithm, rows, output)


def _answer(algorithm: Algorithm, rows: list[Row], output: Path | None) -> None:
    rollouts = algorithm.reply(rows, algorithm.generation.evaluation)
    lines = [
        json.dumps({"prompt": s.row.prompt, "output": s.output, "finish": reply.finish}, ensure_ascii=not output)
        for s, reply in zip(rollouts.samples, rollouts.replies, strict=True)
    ]
    if output and console.speaking():
        storage.write_text(output, "".join(f"{line}\n" for line in lines))
    console.say(f"Wrote {len(lines)} replies to {output}" if output else "\n".join(lines))


def _converse(algorithm: Algorithm, reader: Reader) -> None:
    """Each line of standard input is a prompt of its own."""

    def ask() -> str:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        return sys.stdin.readline()

    for number, line in enumerate(iter(lambda: algorithm.host.topology.from_first(ask), ""), 1):
        if not line.strip():
            continue
        if isinstance(row := reader.read((f"line {number}", line.rstrip("\r\n"))), str):
            console.say(f"error: no reply to prompts that {row}")
            continue
        (sample,) = algorithm.reply([row], algorithm.generation.evaluation, number).samples
        console.say(console.printable(sample.output, keep="\n\t"))
