"""Every layout that a job could have, best first."""

import math
from contextlib import suppress
from dataclasses import replace

from nemo_rl.errors import UserError
from nemo_rl.launch.machine import GIB
from nemo_rl.planning.fitting import fitted
from nemo_rl.planning.memory import STATE, Estimate, Layout

DATA_PARALLEL = Layout(1, 1, False)
_ERROR = 1.15  # the factor within which the tests hold an estimate


def cost(job: Estimate) -> float:
    """The time of a step against an ideal 1. A rule of thumb: only the pipeline's bubble is exact."""
    layout = job.layout
    communication = 1 + 0.15 * math.log2(layout.tensor) + 0.03 * math.log2(layout.pipeline)
    bubble = (job.micro_batches + layout.pipeline - 1) / job.micro_batches
    idle = max(1, job.replicas * job.algorithm.passes[1] / (job.rows * max(1, job.completions_per_row)))
    recomputed = min(1, job.choice.recomputed_layers * layout.pipeline / job.algorithm.pretrained.architecture.layers)
    return communication * bubble * idle * (1 + recomputed / 3)


def ranked(job: Estimate) -> list[Estimate]:
    """Those with headroom first: plain data parallelism, then the fastest. After them the others, smallest first."""
    machine, found = job.machine, []
    for tensor in _divisors(machine.devices):  # tensor ranks communicate too much to lie on several nodes
        for pipeline in _divisors(machine.devices * machine.nodes // tensor):
            with suppress(UserError):
                job.algorithm.check_layout(tensor, pipeline)
                found.append(fitted(replace(job, layout=Layout(tensor, pipeline, tensor > 1))))
    return sorted(found, key=lambda x: (x.layout != DATA_PARALLEL, cost(x)) if x.has_headroom else (2, x.peak))


def best(job: Estimate, choose_layout: bool) -> Estimate:
    """The job with all that was left open settled. If the layout is open, the job's is plain data parallelism."""
    as_given = fitted(job)
    return ranked(job)[0] if choose_layout and not as_given.has_headroom else as_given


def overrides(job: Estimate) -> str:
    layout, sequence = job.layout, " parallel.sequence=true" * job.layout.sequence
    return f"parallel.tensor={layout.tensor} parallel.pipeline={layout.pipeline}{sequence} {job.choice}"


def shortage(job: Estimate) -> str | None:
    """What to say of a job that does not fit."""
    if job.fits:
        return None
    other = ranked(job)[0]
    advice = f"This would fit: {overrides(other)}"
    if not other.fits:
        advice = "No layout fits these devices: use more of them, model.lora.rank, or a lower data.max_length"
    return (
        f"a rank needs about {job.peak / GIB:.1f} GiB and has {job.machine.memory / GIB:.1f}, with {job.choice}. "
        f"{advice}. `nemo-rl plan` shows the parts."
    )


def cannot_fit(job: Estimate) -> bool:
    """Whether it is beyond doubt. A job that is within the estimate's error may try."""
    state = max(sum(stage[part] for part in STATE) for stage in job.stages)
    return state > job.machine.memory or job.peak > _ERROR * job.machine.memory


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
