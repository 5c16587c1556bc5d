"""From settings to a finished run. The command line and `nemo_rl.train` both come here."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.config import written_out
from nemo_rl.errors import UserError
from nemo_rl.job import Job, Records
from nemo_rl.lightning.stored import resumed
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.settings import merge


def train(
    model: str | os.PathLike[str] | Mapping[str, Any],
    *,
    samples: Sequence[Any] | None = None,
    rewards: Sequence[float] | None = None,
    prompts: Records = None,
    eval_prompts: Records = None,
    reward_fn: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    metric_fn: Callable[..., Any] | None = None,
    **settings: Any,
) -> Algorithm:
    """Train with ILQL on `samples` and their `rewards`, or with PPO on `prompts` and a `reward_fn`.

    A sample is a text, a list of strings that alternate between prompt and answer, chat messages, or a
    mapping of columns. Other keywords are the groups of the command line, such as `algorithm="grpo"`
    or `optim={"lr": 1e-5}`. Returns the trained module.
    """
    if samples is not None and prompts is not None:
        raise UserError("give samples and rewards, or prompts and a reward_fn, but not both")
    if rewards is not None and (samples is None or len(samples) != len(rewards)):
        raise UserError(f"there are {len(rewards)} rewards for {0 if samples is None else len(samples)} samples")
    if isinstance(prompts, str) or isinstance(samples, str) or isinstance(eval_prompts, str):
        raise UserError("samples and prompts are lists. For a file, use data={'train': ..., 'eval': ...}.")
    records = prompts if samples is None else samples
    if samples is not None and rewards is not None:
        records = [{**_columns(sample), "reward": reward} for sample, reward in zip(samples, rewards, strict=True)]
    functions = {name: fn for name, fn in (("fn", reward_fn), ("metric_fn", metric_fn)) if fn}
    online = prompts is not None or (samples is None and bool(reward_fn))
    implied = {"model": model, "algorithm": {"_target_": "ppo" if online else "ilql"}, "reward": functions}
    target, groups = written_out(merge(implied, settings))
    return run(resumed(merge(groups, {"algorithm": {"_target_": target}})), records, eval_prompts)


def _columns(sample: Any) -> Mapping[str, Any]:
    return sample if isinstance(sample, Mapping) else {"text" if isinstance(sample, str) else "messages": sample}


def run(
    values: Mapping[str, Any], records: Records = None, held_out: Records = None, checkpoint: Checkpoint | None = None
) -> Algorithm:
    """Train; or with `trainer.max_steps=0`, evaluate the model or a `checkpoint` of it."""
    job = Job(values)
    config, trainer, data = job.config, job.trainer(), job.data(records, held_out)
    task = job.task if config.trainer.max_steps != 0 and not data.has_training_rows else None
    if config.trainer.max_steps != 0:
        if not (data.has_training_rows or task):
            raise UserError("data.train is required: add data.train=FILE, or choose a task")
        job.algorithm.check_training()
    records = task.sample(job.kind.answers) if task else None
    host: Any = trainer.strategy
    host.checkpoint = checkpoint
    with host.running(job.kind.__name__.lower()):
        job.take_task_models(host)
        if task and not records and host.is_global_zero:  # the rank that reads the data
            records = task.generate(host.folder.path / "task", job.algorithm, host.root_device)
        trainer.fit(job.algorithm, job.data(records, held_out) if task else data)
    return job.algorithm
