"""What a run tells its algorithm and its reward models about itself."""

import datetime
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from nemo_rl.models.layout import Layout
from nemo_rl.models.spec import ModelSpec
from nemo_rl.types.policy import Policy
from nemo_rl.types.ranks import Ranks

# Each use of randomness has its own stream, keyed by the seed, this number and the step.
ROLLOUT_STREAM, EVALUATION_STREAM, ORDER_STREAM, DATA_STREAM, CHOICE_STREAM = range(5)

type Timer = Callable[[str], AbstractContextManager[None]]
"""Adds the time spent inside it to the metric `time/<phase>`."""


@dataclass(frozen=True)
class RunContext:
    """It is the same on every rank, except for `device` and `ranks`."""

    seed: int
    date: datetime.date
    steps: int  # of the whole run, and 0 if it only evaluates
    steps_per_epoch: int
    is_task: bool  # whether its settings come from a built-in task
    device: torch.device
    dtype: torch.dtype
    layout: Layout
    ranks: Ranks
    timer: Timer
    build_policy: Callable[[ModelSpec], Policy]
