"""Fitting a run to its devices, from its real rows and before any weight is loaded."""

from typing import NamedTuple

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.errors import UserError
from nemo_rl.launch import machine
from nemo_rl.launch.machine import GIB, Machine
from nemo_rl.models.layout import Layout
from nemo_rl.models.spec import MemoryChoice
from nemo_rl.planning import layouts
from nemo_rl.planning.memory import Estimate
from nemo_rl.run.datamodule import DataModule
from nemo_rl.run.open_run import OpenRun


class Sizing(NamedTuple):
    layout: Layout
    memory: MemoryChoice
    remark: str


def size_run(strategy: OpenRun, algorithm: Algorithm, data: DataModule) -> Sizing:
    """On rank 0. Refuses a run that cannot fit."""
    trainer, parallel, kind = algorithm.trainer, strategy.parallel, strategy.root_device.type
    devices = Machine(
        kind,
        trainer.num_devices,
        trainer.num_nodes,
        trainer.precision,
        machine.memory(kind, trainer.num_devices),
        machine.rated(kind),
    )
    rows, decodes = min(data.batch_size, data.statistics.size), sum(row.prompt is not None for row in data.eval_rows)
    assert data.statistics.lengths
    layout = parallel.layout
    given = Estimate(algorithm, devices, layout, data.statistics.lengths, rows, strategy.max_tokens, decodes)
    job = layouts.best(given, parallel.is_open)
    if layouts.cannot_fit(job):
        raise UserError(f"the run cannot fit: {layouts.shortage(job)}")
    planned = f"Planned at {job.peak / GIB:.1f} of {devices.memory / GIB:.1f} GiB on each rank, with {job.choice}."
    return Sizing(job.layout, job.choice, planned if job.fits else f"warning: {layouts.shortage(job)}")
