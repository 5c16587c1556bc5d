"""The Lightning strategy: it starts the ranks, opens the run folder, and builds the policies."""

import datetime
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.precision import Precision
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers.launcher import _Launcher

from nemo_rl import console
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.errors import MEMORY_ADVICE, UserError, disk_full, explain, out_of_memory
from nemo_rl.launch import heap, machine, process_group, signals
from nemo_rl.launch.ranks import RankInfo, detect, place
from nemo_rl.launch.settings import ParallelSettings
from nemo_rl.launch.spawn import spawn
from nemo_rl.launch.watchdog import Watchdog
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.layout import Layout
from nemo_rl.models.spec import MemoryChoice, ModelSpec
from nemo_rl.processes import fork_by_default
from nemo_rl.run.datamodule import DataModule
from nemo_rl.run.folder import RunFolder
from nemo_rl.run.lightning import KnownRanks
from nemo_rl.run.settings import BatchSettings, RunSettings
from nemo_rl.run.stopwatch import Stopwatch
from nemo_rl.run.stored import StoredRun
from nemo_rl.run.supervisor import Supervisor
from nemo_rl.settings import merge
from nemo_rl.types.context import RunContext
from nemo_rl.types.policy import Policy

if TYPE_CHECKING:
    from nemo_rl.engine.parallel.collectives import HostGroup
    from nemo_rl.engine.parallel.topology import Topology

_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}


class MegatronStrategy(DDPStrategy):
    """`max_tokens` is `batch.max_tokens`, and `run` holds the `run.*` settings.

    The command line also gives its `task`; the name of a `logger` to make in the run folder, in place of the
    trainer's; and a `checkpoint` to evaluate, in place of the starting model.
    """

    topology: "Topology"
    folder: RunFolder
    date: datetime.date

    def __init__(
        self,
        *,
        max_tokens: int | None = None,
        run: Mapping[str, Any] | RunSettings | None = None,
        task: str | None = None,
        logger: str | None = None,
        checkpoint: Checkpoint | None = None,
        **parallel: Any,
    ) -> None:
        super().__init__(cluster_environment=KnownRanks(lambda: self.rank_info))
        self.parallel = ParallelSettings.parse(parallel, "parallel")
        self.task, self.logger, self.checkpoint = task, logger, checkpoint
        self._given = {"run": run or {}, "batch": {} if max_tokens is None else {"max_tokens": max_tokens}}
        self.inherit({})
        self.started = time.monotonic()
        self._memory: MemoryChoice | None = None
        self.exit_code = 0
        self.is_running = False

    def inherit(self, stored: Mapping[str, Any]) -> None:
        """On a resume, take each setting that was not given from the stored run."""
        groups = merge(stored, self._given)
        self.run = RunSettings.parse(groups["run"], "run")
        self.max_tokens = BatchSettings.parse(groups["batch"], "batch").max_tokens

    @property
    def precision_plugin(self) -> Precision:
        return self._precision_plugin or Precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        """The precision selects Megatron's dtype. Lightning casts nothing."""
        self._precision_plugin = None  # while a strategy has a plugin, Lightning ignores the trainer's precision
        if plugin:
            if plugin.precision not in _DTYPES:
                raise UserError(f"trainer.precision={plugin.precision}: use {' or '.join(_DTYPES)}")
            self._precision_plugin = Precision()
            self._precision_plugin.precision = plugin.precision

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision_plugin.precision]

    def set_world_ranks(self) -> None:
        """Lightning calls this while it builds the trainer, so a wrong launch fails at once."""
        self.parallel.check(self.num_processes, self.num_nodes)
        self.rank_info = place(detect(os.environ, os.isatty(0)), self.num_processes, self.num_nodes, os.environ)
        os.environ["RANK"] = str(self.rank_info.rank)  # the first thing that NeMo's rank utilities read
        super().set_world_ranks()
        console.calm()
        fork_by_default()

    def _configure_launcher(self) -> None:
        self._launcher = _Launch(self)

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """All ranks are up and the run folder is ours. On several ranks, an error ends the process."""
        if self.is_running:
            yield
            return
        with signals.listening(), self._ranks(), RunFolder.open(self.run.dir, name, self.world) as self.folder:
            self.is_running, self.exit_code = True, 0
            self.date = self.run.date or self.world.from_first(datetime.date.today)
            try:
                with heap.kept() if self.root_device.type == "cpu" else nullcontext():
                    yield
            except Exception as error:
                if out_of_memory(error):
                    error.add_note(MEMORY_ADVICE)
                if disk_full(error):
                    raise UserError(explain(error)) from error
                raise
            finally:
                self.is_running = False
        if self.exit_code:
            sys.exit(self.exit_code)

    @contextmanager
    def _ranks(self) -> Iterator[None]:
        if self.world_size == 1:
            self._join(self.rank_info)
            yield
            return
        machine.prepare_cuda(self.parallel)
        machine.raise_file_limit()
        if dist.is_initialized() and dist.get_world_size() != self.world_size:
            dist.destroy_process_group()
        fresh = self.rank_info.spawns and not dist.is_initialized()
        rank_info, children = spawn(self.rank_info) if fresh else (self.rank_info, [])
        watchdog = Watchdog(rank_info, children)
        try:
            self._join(rank_info)
            watchdog.connect(self.world.from_first)
            yield
            watchdog.close(self.barrier)
        except BaseException as error:
            watchdog.fail(error)

    def _join(self, rank_info: RankInfo) -> None:
        device = self.root_device
        assert self.accelerator
        self.accelerator.setup_device(device)
        if device.type == "cuda" and self.dtype == torch.bfloat16 and not machine.has_bf16():
            raise UserError("trainer.precision=bf16-mixed needs a GPU from Ampere on. Use trainer.precision=32-true.")
        process_group.join(rank_info, device)
        if device.type == "cuda":
            machine.configure_allocator()
        self._start_topology()
        self.stopwatch = Stopwatch(device)

    def adopt(self, layout: Layout, memory: MemoryChoice) -> None:
        """Take what was chosen from the run's data. Until then, a run with no layout given is data-parallel."""
        self._memory = memory
        if layout != self.parallel.layout:
            self.parallel = ParallelSettings(**asdict(layout))
            self._start_topology()

    def take_peak_bytes(self) -> int:
        """The most that any rank has held since the last call."""
        from nemo_rl.engine import kernels

        return max(self.world.gather(kernels.on(self.root_device).take_peak_bytes()))

    def _start_topology(self) -> None:
        from nemo.utils import AppState

        from nemo_rl.engine.parallel.topology import start

        parallel, rank_info = self.parallel, self.rank_info
        self.topology = topology = start(parallel.layout, self.root_device)
        state = AppState()
        state.global_rank, state.local_rank, state.world_size = rank_info.rank, rank_info.local, rank_info.world
        axes = {"tensor_model": topology.tensor, "pipeline_model": topology.pipeline, "data": topology.data}
        for name, axis in axes.items():
            setattr(state, f"{name}_parallel_rank", axis.rank)
            setattr(state, f"{name}_parallel_size", axis.size)

    @property
    def world(self) -> "HostGroup":
        return self.topology.world

    @property
    def background(self) -> "HostGroup":
        return self.topology.background

    def context(self, steps: int, steps_per_epoch: int) -> RunContext:
        return RunContext(
            seed=self.run.seed,
            date=self.date,
            steps=steps,
            steps_per_epoch=steps_per_epoch,
            is_task=bool(self.task),
            device=self.root_device,
            dtype=self.dtype,
            layout=self.parallel.layout,
            ranks=self.world,
            timer=self.stopwatch,
            build_policy=self._build_policy,
        )

    def _build_policy(self, spec: ModelSpec) -> Policy:
        from nemo_rl.engine.train.policy import MegatronPolicy

        memory = self._memory or spec.fastest_choice(self.root_device.type, self.max_tokens)
        return MegatronPolicy(spec, self.topology, self.dtype, memory, self.run.seed, self.stopwatch)

    def exit_after_run(self, code: int) -> None:
        """End the process with that code, once the ranks have parted and the run folder is closed."""
        self.exit_code = code

    def setup_environment(self) -> None:
        """`running` has done it."""

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        """The engine places every tensor itself."""
        return nullcontext()

    def configure_ddp(self) -> None:
        """Each policy has Megatron's own wrapper."""

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.world.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.world.gather(obj)[src] if hasattr(self, "topology") else obj

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return batch

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        raise UserError("Lightning's checkpoints cannot hold a sharded model. Ours are in run.dir; see run.save_every.")

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        raise UserError("ckpt_path is not used. To resume, give MegatronStrategy the same run={'dir': ...}.")


class _Launch(_Launcher):
    def __init__(self, strategy: MegatronStrategy) -> None:
        self._strategy = strategy

    @property
    def is_interactive_compatible(self) -> bool:
        return self._strategy.world_size == 1

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        assert trainer
        module: Any = args[0]
        supervisor = Supervisor.attach(self._strategy, trainer, module)
        # A job that is running already took its settings from the stored run when it was made.
        stored = None if self._strategy.is_running else StoredRun.to_resume(self._strategy.run.dir)
        if stored and stored.algorithm == type(module).__name__:
            for part in (self._strategy, *args):
                if isinstance(part, MegatronStrategy | Algorithm | DataModule):
                    part.inherit(stored.settings)
        with self._strategy.running(type(module).__name__.lower()), supervisor.guarding():
            module.fix_date(self._strategy.date)
            return function(*args, **kwargs)

    def kill(self, signum: Any) -> None:
        """The watchdog ends the other ranks."""
