"""Every layout that a job could have, best first."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from nemo_rl.errors import UserError
from nemo_rl.launch.machine import GIB
from nemo_rl.models.layout import Layout
from nemo_rl.planning.fitting import fitted
from nemo_rl.planning.memory import STATE, Estimate
from nemo_rl.planning.speed import step_seconds

DATA_PARALLEL = Layout()
_LONG_ROW, _MOST_STAGES = 8192, 16
_ERROR = 1.15  # the factor within which the tests hold an estimate


def cost(job: Estimate) -> float:
    return step_seconds(job).total()


def ranked(job: Estimate) -> list[Estimate]:
    """Those with headroom first: plain data parallelism, then the fastest. After them the others, smallest first."""
    found = []
    for layout in _candidates(job):
        with suppress(UserError):
            job.algorithm.check_layout(layout)
            found.append(fitted(replace(job, layout=layout)))
    return sorted(found, key=lambda x: (x.layout != DATA_PARALLEL, cost(x)) if x.has_headroom else (2, x.peak))


def _candidates(job: Estimate) -> Iterator[Layout]:
    """Tensor ranks communicate too much to lie on several nodes. Decoding is slow through an interleaved pipeline."""
    has_experts, is_long = job.algorithm.pretrained.architecture.experts, job.longest_episode > _LONG_ROW
    for tensor in _divisors(job.machine.devices):
        for pipeline in [size for size in _divisors(job.ranks // tensor) if size <= _MOST_STAGES]:
            rest = _divisors(job.ranks // (tensor * pipeline))
            chunks = [1, 2] if pipeline > 1 and not job.algorithm.samples else [1]
            for sizes in product(rest if is_long else [1], rest if has_experts else [1], chunks):
                yield Layout(tensor, pipeline, tensor > 1, *sizes)


def best(job: Estimate, choose_layout: bool) -> Estimate:
    """The job with all that was left open settled. If the layout is open, the job's is plain data parallelism."""
    as_given = fitted(job)
    return ranked(job)[0] if choose_layout and not as_given.has_headroom else as_given


def overrides(job: Estimate) -> str:
    return f"{job.layout.overrides()} {job.choice}"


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
