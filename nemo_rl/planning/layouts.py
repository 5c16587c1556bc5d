"""Every layout that a job could have, best first."""

import math
from contextlib import suppress
from dataclasses import replace

from nemo_rl.errors import UserError
from nemo_rl.launch.machine import GIB
from nemo_rl.planning.memory import Estimate, Layout

HEADROOM = 0.9  # of a device's memory, since activations are only estimated


def cost(job: Estimate) -> float:
    """The time of a step against an ideal 1. A rule of thumb: only the pipeline's bubble is exact."""
    layout = job.layout
    communication = 1 + 0.15 * math.log2(layout.tensor) + 0.03 * math.log2(layout.pipeline)
    bubble = (job.micro_batches + layout.pipeline - 1) / job.micro_batches
    idle = max(1, job.replicas * job.algorithm.passes[1] / (job.rows * max(1, job.completions_per_row)))
    return communication * bubble * idle * (4 / 3 if layout.recompute else 1)


def ranked(job: Estimate) -> list[Estimate]:
    """Those that fit with room to spare, fastest first; then the others, smallest first."""
    machine, found = job.machine, []
    for tensor in _divisors(machine.devices):  # tensor ranks communicate too much to lie on several nodes
        for pipeline in _divisors(machine.devices * machine.nodes // tensor):
            with suppress(UserError):
                job.algorithm.check_layout(tensor, pipeline)
                lean = replace(job, layout=Layout(tensor, pipeline, tensor > 1, True))
                fast = replace(lean, layout=replace(lean.layout, recompute=job.layout.recompute))
                found.append(fast if roomy(fast) else lean)
    return sorted(found, key=lambda option: (0, cost(option)) if roomy(option) else (1, option.peak))


def roomy(job: Estimate) -> bool:
    return job.peak <= HEADROOM * job.machine.memory


def overrides(layout: Layout) -> str:
    flags = ["parallel.sequence=true"] * layout.sequence + ["model.recompute=true"] * layout.recompute
    return " ".join([f"parallel.tensor={layout.tensor}", f"parallel.pipeline={layout.pipeline}", *flags])


def warning(job: Estimate) -> str | None:
    if job.fits:
        return None
    best = ranked(job)[0]
    advice = f"This would fit: {overrides(best.layout)}" if best.fits else "No layout fits these devices"
    return (
        f"warning: a rank needs about {job.peak / GIB:.1f} GiB and has {job.machine.memory / GIB:.1f}. {advice}. "
        "`nemo-rl plan` shows the parts."
    )


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
