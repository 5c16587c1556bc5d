"""From settings to a finished run. The command line and `nemo_rl.train` both come here."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from pytorch_lightning import Trainer

from nemo_rl import console
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.algorithms.online import check_online
from nemo_rl.config import Config, TrainerSettings, parse
from nemo_rl.data.files import resolve
from nemo_rl.errors import UserError
from nemo_rl.lightning.datamodule import DataModule
from nemo_rl.lightning.hpu import HPUAccelerator
from nemo_rl.lightning.loggers import check_logger
from nemo_rl.lightning.placement import detect
from nemo_rl.lightning.strategy import MegatronStrategy
from nemo_rl.models.source import Source
from nemo_rl.rewards.panel import Panel
from nemo_rl.settings import merge
from nemo_rl.tasks import BUILT_IN, Task

Records = Iterable[Any] | None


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
    records = prompts if samples is None else list(samples)
    if samples is not None and rewards is not None:
        records = [{**_columns(sample), "reward": reward} for sample, reward in zip(samples, rewards, strict=True)]
    functions = {name: fn for name, fn in (("fn", reward_fn), ("metric_fn", metric_fn)) if fn}
    online = prompts is not None or (samples is None and bool(reward_fn))
    implied = {"model": model, "algorithm": {"_target_": "ppo" if online else "ilql"}, "reward": functions}
    return run(merge(implied, settings), records, eval_prompts)


def _columns(sample: Any) -> Mapping[str, Any]:
    return sample if isinstance(sample, Mapping) else {"text" if isinstance(sample, str) else "messages": sample}


def run(values: Mapping[str, Any], train_records: Records = None, eval_records: Records = None) -> Algorithm:
    kind, config = parse(values)
    strategy = MegatronStrategy(
        **config.parallel.model_dump(), max_tokens=config.batch.max_tokens, run=config.run.model_dump()
    )
    strategy.task, strategy.logger = config.task, config.logger
    trainer = _trainer(config.trainer, strategy)
    task: Task | None = import_module(f"nemo_rl.tasks.{config.task}").TASK if config.task else None
    _check(kind, config, strategy, task, has_records=train_records is not None)
    with strategy.running(kind.__name__.lower()):
        home, path = strategy.folder.path / "task", config.model.path
        if task and path == BUILT_IN:
            path = strategy.topology.from_first(lambda: task.model(home, config.run.seed, kind.online))
        wanted = not (config.data.train or train_records) and config.trainer.max_steps != 0
        if task and wanted and strategy.is_global_zero:  # the rank that holds the data
            train_records = task.train(home, path, config.reward, kind.online, strategy.root_device)
        algorithm = kind(
            config.model.model_dump() | {"path": path},
            reward=dict(config.reward),
            optim=config.optim.model_dump(),
            generation=config.generation.model_dump(exclude_unset=True),
            **config.algorithm.model_dump(exclude_unset=True),
        )
        options = config.data.model_dump()
        options |= {"train_files": options.pop("train"), "eval_files": options.pop("eval")}
        data = DataModule(train_records, eval_records, config.batch.size, **options)
        data.task_prompts = task.eval() if task else []
        trainer.fit(algorithm, data)
    return algorithm


def _check(
    kind: type[Algorithm], config: Config, strategy: MegatronStrategy, task: Task | None, has_records: bool
) -> None:
    """Find what is wrong while it costs seconds on one process."""
    check_logger(config.logger)
    resolve(config.data.eval, "data.eval")
    if config.trainer.max_steps != 0:
        if not (resolve(config.data.train, "data.train") or has_records or task):
            raise UserError("data.train is required: add data.train=FILE, or choose a task")
        if kind.online:
            check_online(config.generation, config.reward)
    built_in = task and config.model.path == BUILT_IN
    architecture = task.architecture() if task and built_in else Source(config.model.path).architecture
    architecture.check_layout(config.parallel.tensor, config.parallel.pipeline)
    if config.model.attention == "flash":
        config.model.use_flash(strategy.root_device, strategy.dtype, architecture.head_size)
    Panel(config.reward)


def _trainer(settings: TrainerSettings, strategy: MegatronStrategy) -> Trainer:
    console.calm()
    launch = detect(os.environ, os.isatty(0))
    gpus = torch.cuda.device_count()
    accelerator: Any = {"auto": "cuda" if gpus else "cpu", "gpu": "cuda"}.get(
        settings.accelerator, settings.accelerator
    )
    on_cpu, present = accelerator == "cpu", gpus
    if accelerator == "hpu":
        accelerator = HPUAccelerator()
        present = accelerator.auto_device_count()
    tasks = launch.tasks if launch.name == "sbatch" else launch.per_node
    devices = settings.devices or (tasks if tasks > 1 or on_cpu or launch.name == "torchrun" else max(1, present))
    if not on_cpu and devices > present:
        raise UserError(
            f"trainer.devices={devices}, but this process sees {present} accelerators. Lower it, let each task "
            "see all those of its node, or try the run with trainer.accelerator=cpu."
        )
    return Trainer(
        strategy=strategy,
        accelerator=accelerator,
        devices=devices,
        num_nodes=settings.num_nodes or launch.nodes or 1,
        precision=settings.precision or ("32-true" if on_cpu else "bf16-mixed"),
        max_steps=-1 if settings.max_steps is None else settings.max_steps,
        max_epochs=settings.max_epochs or (1 if settings.max_steps is None else -1),
        max_time=settings.max_time,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_autolog_hparams=False,
    )
