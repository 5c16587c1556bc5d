"""What `nemo-rl plan` prints."""

import math

from nemo_rl import console
from nemo_rl.launch.machine import GIB
from nemo_rl.models.budgets import HEADROOM
from nemo_rl.planning.layouts import cost, overrides, ranked, shortage
from nemo_rl.planning.memory import PARTS, Estimate
from nemo_rl.planning.speed import step_seconds

_LAYOUTS = 6
_FITS = "It fits. Activations and the cache take turns, so the peak counts the larger."


def show(job: Estimate, rows: int, steps: int | None, checkpoints: int) -> None:
    """`rows` is the size of the data, or 0 if there is none to read."""
    algorithm, machine, layout = job.algorithm, job.machine, job.layout
    (epochs, minibatches), (tokens, trained) = algorithm.passes, job.row_tokens
    sampled = f", {job.rows * job.completions_per_row:,} sampled completions" if job.completions_per_row else ""
    data = f"{rows:,} rows" if rows else "none given, so assumed"
    epoch = f", {math.ceil(rows / job.rows):,} an epoch" if rows else ""
    lines = {
        "Job": f"{type(algorithm).__name__} on {algorithm.pretrained.path}, {machine.precision}",
        "Devices": f"{machine.nodes} x {machine.devices} {machine.kind} of {_gib(machine.memory)} GiB: "
        + layout.describe(job.ranks),
        "Data": f"{data}; {tokens:,.0f} tokens a row, {trained:,.0f} of them trained",
        "Step": f"{job.rows:,} rows{sampled}, about {job.rows * tokens:,.0f} tokens; updates: {epochs * minibatches}",
        "Update": f"micro-batches on each replica: {job.micro_batches}, of at most {job.max_tokens:,} tokens",
        "Memory": str(job.choice),
        **({"Time": _time(job)} if machine.device else {}),
        "Run": f"{steps:,} steps{epoch}" if steps is not None else "its steps depend on the data",
        "Disk": f"up to {_gib(checkpoints * job.checkpoint_bytes + job.export_bytes)} GiB for the whole run: "
        f"{checkpoints} x {_gib(job.checkpoint_bytes)} GiB a checkpoint, and {_gib(job.export_bytes)} GiB the export",
    }
    console.say("\n".join(f"{name:8}{text}" for name, text in lines.items()))
    stages = dict(enumerate(job.stages))
    shown = {0, max(stages, key=lambda stage: job.total(stages[stage])), len(stages) - 1}
    table = [{"part": part} | {f"stage {n}": _gib(stages[n][part]) for n in sorted(shown)} for part in PARTS]
    table.append({"part": "peak"} | {f"stage {n}": _gib(job.total(stages[n])) for n in sorted(shown)})
    console.show_table("GiB on each rank, estimated", table)
    console.say(f"warning: {text}" if (text := shortage(job)) else _FITS)
    options = [option for option in ranked(job) if option.has_headroom][:_LAYOUTS]
    console.say(f"Layouts within {HEADROOM:.0%} of the memory, best first:" + " none" * (not options))
    for option in options:
        console.say(
            f"{_gib(option.peak):>7} GiB, time x{cost(option) / min(map(cost, options)):.2f}: {overrides(option)}"
        )


def _time(job: Estimate) -> str:
    seconds = step_seconds(job)
    parts = ", ".join(
        f"{name} {value:.2g}" if value < 100 else f"{name} {value:,.0f}" for name, value in seconds.items() if value
    )
    rate = job.rows * job.row_tokens[0] / seconds.total() / job.ranks
    return f"about {seconds.total():,.1f} s a step ({parts}), or {rate:,.0f} tokens/s on each device, estimated"


def _gib(size: int) -> str:
    return f"{size / GIB:,.{1 if size >= 10 * GIB else 2}f}"
