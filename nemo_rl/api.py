"""`nemo_rl.train`: a whole run in one call, with the arguments of trlx's."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.cli.config import written_out
from nemo_rl.cli.job import GivenRows, run
from nemo_rl.errors import UserError
from nemo_rl.run.stored import resumed
from nemo_rl.settings import merge


def train(
    model: str | os.PathLike[str] | Mapping[str, Any],
    *,
    samples: Sequence[Any] | None = None,
    rewards: Sequence[float] | None = None,
    prompts: GivenRows = None,
    eval_prompts: GivenRows = None,
    reward_fn: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    metric_fn: Callable[..., Any] | None = None,
    **settings: Any,
) -> Algorithm:
    """Train with ILQL on `samples` and their `rewards`, or with PPO on `prompts` and a `reward_fn`.

    A sample is a text, a list of strings that alternate between prompt and completion, chat messages, or a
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
