"""Using what a run made: `nemo-rl eval` and `nemo-rl generate`, on a checkpoint or an export."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from nemo_rl import console, storage
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.settings import ALGORITHMS, command_name
from nemo_rl.cli.config import algorithm_class
from nemo_rl.cli.job import Job, run
from nemo_rl.data.files import Records
from nemo_rl.data.rows import Reader, Row
from nemo_rl.errors import UserError
from nemo_rl.launch import signals
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.run import checkpoints
from nemo_rl.run.stored import REFERENCES, StoredRun, base_model
from nemo_rl.run.strategy import MegatronStrategy
from nemo_rl.settings import Location, Settings, flatten, merge

_INHERITED = ("task", "algorithm", "data", "batch", "generation", "rollout", "reward", "completions", "judge")
_RENDERING = ("system_prompt", "chat_template_kwargs", "end_every_answer")
_ROUND_ROWS = 8192  # that are completed together. It is fixed, so that the samples do not depend on the layout.


class GenerateSettings(Settings):
    prompts: Location | None = None
    output: Location | None = None
    chat: bool | None = None


def evaluate(given: Mapping[str, Any], checkpoint: str | None) -> None:
    values, stored = _settings(given, checkpoint, scored=True)
    run(merge(values, {"trainer": {"max_steps": 0}}), checkpoint=stored)


def _settings(given: Mapping[str, Any], checkpoint: str | None, scored: bool) -> tuple[dict, Checkpoint | None]:
    """The given settings over those of the run: for a checkpoint, and for an export if no algorithm is named.

    Unless `scored`, the run's data, rewards and judge are not wanted.
    """
    path, wanted = flatten(given).get("model.path"), {"algorithm._target_", "rollout.tools", "rollout.environment"}
    if scored:
        wanted |= {key for key in REFERENCES if key.startswith(("algorithm.", "data.", "reward.", "judge."))}
    if checkpoint:
        stored = Checkpoint.find(checkpoint)
        stored.verify()
        inherited = _inherited(StoredRun.of(stored), given, wanted | ({"model.lora.path"} if scored else set()))
        model = stored.model.model_dump(exclude={"lora": {"path"}}) | {"path": path or base_model(stored)}
        return merge(merge({"model": model}, inherited), given), stored
    if not (path or given.get("task")):
        raise UserError("name what to use: checkpoint=RUN_FOLDER, or model.path=EXPORT")
    if not path or "_target_" in (given.get("algorithm") or {}):
        return dict(given), None
    pretrained = PretrainedModel(str(path), unsteered=True)
    name = "ilql" if "q_heads" in pretrained.head_settings else "reward" if pretrained.classifier else "sft"
    if (trained := command_name(str(pretrained.exported.get("trained_with")))) in ALGORITHMS and trained != "gkd":
        name = trained
    inherited = {}
    if pretrained.exported and (stored_run := StoredRun.around(pretrained.folder)):
        inherited = _inherited(stored_run, given, {key for key in wanted if not key.startswith("judge.")})
        # An export may have been made with another strength of steering than its run had.
        inherited["algorithm"] = {k: x for k, x in inherited["algorithm"].items() if k not in pretrained.head_settings}
    if inherited.pop("judge", None) and scored:
        console.say("A win rate needs the starting model: for that, use checkpoint=RUN_FOLDER.")
    return merge(merge({"algorithm": {"_target_": name}}, inherited), given), None


def _inherited(stored: StoredRun, given: Mapping[str, Any], wanted: set[str]) -> dict[str, Any]:
    settings = stored.settings
    values = {group: settings[group] for group in _INHERITED if group in settings}
    values["run"] = {key: value for key, value in settings["run"].items() if key in ("seed", "date")}
    generation = values.setdefault("generation", {})
    generation |= generation.pop("eval", {})  # so that `generation.top_k` has its effect, not only `generation.eval.*`
    if flatten(given).get("data.eval"):  # all of whose rows are meant
        values["data"].pop("eval_replies", None)
    if flatten(given).get("data.eval") or not values["data"].get("holdout"):
        values["data"]["holdout"] = 0
        if flatten(given).get("data.eval") or stored.names("data.eval"):
            wanted = wanted - {"data.train"}  # which need no longer be there
    return merge(values, stored.references(given, wanted))


def generate(given: Mapping[str, Any], checkpoint: str | None, options: Mapping[str, Any]) -> None:
    settings = GenerateSettings.parse(options)
    output = Path(settings.output).expanduser() if settings.output else None
    if output and not settings.prompts:
        raise UserError("output=FILE takes the completions to prompts=FILE")
    if output and (output.exists() or not output.absolute().parent.is_dir()):
        raise UserError(f"output={output} must be a new file in a folder that exists")
    if output and _partial(output).exists():
        raise UserError(f"{_partial(output)} has the completions of a job that did not finish. Move it or delete it.")
    values, stored = _settings(given, checkpoint, scored=False)
    kind = algorithm_class((values.get("algorithm") or {}).get("_target_", "sft"))
    if kind.answers == "ranked":
        raise UserError("a reward model gives scores, not text. Use it as reward.model, or with nemo-rl eval.")
    rendering = {key: value for key, value in values.get("data", {}).items() if key in _RENDERING}
    values |= {"reward": {}, "judge": {}, "task": None, "data": merge(rendering, given.get("data", {}))}
    values |= {} if kind.steer else {"algorithm": {"_target_": "sft"}}
    with TemporaryDirectory() as scratch:
        job = Job(merge({"run": {"dir": scratch}}, merge(values, {"trainer": {"max_steps": 0}})))
        algorithm, trainer = job.algorithm, job.trainer()
        trained_on = stored.state["algorithm"].get("chat") if stored else algorithm.pretrained.exported.get("chat")
        # A model that has a template but was not taught to end its turns is an instruct model once trained on chats.
        chat = settings.chat if settings.chat is not None else trained_on
        chosen = {} if chat is None or "data.format" in flatten(given) else {"format": "chat" if chat else "raw"}
        if chosen.get("format") == "chat" and settings.chat is None and algorithm.encoder.template.is_instruct:
            chosen = {"format": "auto"}  # which leaves a rendered prompt alone
        data, longest = job.config.data.model_copy(update=chosen), algorithm.generation.evaluation.max_new_tokens
        reader = algorithm.prompt_reader(settings=data, max_length=algorithm.context_length, max_new_tokens=longest)
        rows = reader.all(Records("prompts", [settings.prompts])) if settings.prompts else None
        strategy = cast(MegatronStrategy, trainer.strategy)
        with strategy.running("generate"), signals.obeying():
            algorithm.join(strategy.context(0, 0), job.data().training_data)
            algorithm.configure_model()
            if stored:
                checkpoints.load(strategy, algorithm, stored)
            if rows is None:
                _converse(strategy, algorithm, reader)
            else:
                _complete(algorithm, rows, output)


def _partial(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def _complete(algorithm: Algorithm, rows: list[Row], output: Path | None) -> None:
    """The completions are written round by round, so that a job which is killed keeps those that it has made."""
    for number, first in enumerate(range(0, len(rows), _ROUND_ROWS)):
        own = rows[first : first + _ROUND_ROWS]
        rollouts = algorithm.rollouts.for_evaluation(own, algorithm.generation.evaluation, algorithm.steer, number)
        if not console.is_rank_zero():
            continue
        lines = [json.dumps(rollouts.described(n), ensure_ascii=not output) for n in range(len(own))]
        if not output:
            console.say("\n".join(lines))
            continue
        with _partial(output).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in lines)
        storage.sync(_partial(output))
        if first + len(own) < len(rows):
            console.say(f"{first + len(own)} of {len(rows)} completions are in {_partial(output)}")
    if output and console.is_rank_zero():
        _partial(output).rename(output)
        storage.sync(output.parent)
        console.say(f"Wrote {len(rows)} completions to {output}")


def _converse(strategy: MegatronStrategy, algorithm: Algorithm, reader: Reader) -> None:
    """Each line of standard input is a prompt of its own."""

    def ask() -> str:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        return sys.stdin.readline()

    for number, line in enumerate(iter(lambda: strategy.world.from_first(ask), ""), 1):
        if not line.strip():
            continue
        (reading,) = reader.read([(f"line {number}", line.rstrip("\r\n"))])
        if reading.dropped:
            console.say(f"error: no completion to prompts that {reading.dropped}")
            continue
        settings = algorithm.generation.evaluation
        (sample,) = algorithm.rollouts.for_evaluation(reading.rows, settings, algorithm.steer, number).samples
        console.say(console.printable(sample.output, keep="\n\t"))
