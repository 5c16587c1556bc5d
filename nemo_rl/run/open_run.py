"""What the parts of a run may ask of its strategy, once the ranks are up and the folder is open."""

import datetime
from typing import TYPE_CHECKING, Protocol

import torch

from nemo_rl.launch.settings import ParallelSettings
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.layout import Layout
from nemo_rl.models.spec import MemoryChoice
from nemo_rl.run.folder import RunFolder
from nemo_rl.run.settings import RunSettings
from nemo_rl.run.stopwatch import Stopwatch
from nemo_rl.types.context import RunContext

if TYPE_CHECKING:
    from nemo_rl.engine.parallel.collectives import HostGroup


class OpenRun(Protocol):
    run: RunSettings
    parallel: ParallelSettings
    max_tokens: int | None
    task: str | None
    logger: str | None
    checkpoint: Checkpoint | None  # that is being evaluated
    folder: RunFolder
    date: datetime.date
    stopwatch: Stopwatch
    started: float  # by the monotonic clock
    exit_code: int

    @property
    def world(self) -> "HostGroup": ...

    @property
    def background(self) -> "HostGroup":
        """All ranks, for a thread other than the main one."""

    @property
    def root_device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def adopt(self, layout: Layout, memory: MemoryChoice) -> None: ...

    def context(self, steps: int, steps_per_epoch: int) -> RunContext: ...

    def take_peak_bytes(self) -> int: ...

    def exit_after_run(self, code: int) -> None: ...
