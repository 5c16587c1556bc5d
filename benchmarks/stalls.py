"""What starting, saving and resuming cost rank 0, in a simulated world of tensor-parallel groups of eight.

Its peers are simulated beneath `torch.distributed`. Each reports a file like its own, with tensors of other names.
"""

import datetime
import os
import pickle
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from cluster import fake_world
from workloads import append_rows

import nemo_rl
from nemo_rl.engine.parallel.topology import Topology
from nemo_rl.engine.train.policy import MegatronPolicy
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.layout import Layout
from nemo_rl.models.spec import MemoryChoice
from nemo_rl.run import checkpoints
from nemo_rl.run.folder import RunFolder
from nemo_rl.run.identity import contents
from nemo_rl.run.saving import Saver
from nemo_rl.run.settings import RunSettings
from nemo_rl.run.stopwatch import Stopwatch
from nemo_rl.types.context import RunContext


def _all_gather_object(values: list[Any], own: Any, group: Any = None) -> None:
    """Where work is shared out by number, each peer has done the numbers after ours."""
    payloads = [
        pickle.dumps({number + rank: x for number, x in own.items()} if isinstance(own, dict) else own)
        for rank in range(len(values))
    ]
    values[:] = map(pickle.loads, payloads)


def _gather_object(own: Any, values: list[Any], *_: Any, folder: Path) -> None:
    (checksums, index), values[0] = own, own
    (staged,) = folder.glob("checkpoints/.*")
    for rank in range(1, len(values)):
        names = {name: name.replace("rank_0", f"rank_{rank}") for name in index}
        for name, theirs in names.items():
            os.link(staged / name, staged / theirs)
        keys = {names[name]: {f"{rank}/{key}": shape for key, shape in index[name].items()} for name in index}
        values[rank] = {names[name]: checksums[name] for name in index}, keys


def main(ranks: int, model: Path, run: Path) -> None:
    seconds, device, folder = {}, torch.device("cpu"), RunFolder(run / "run")

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - began

    with ExitStack() as stack:
        fake_world(stack, 0, ranks)
        stack.enter_context(patch.object(dist, "all_gather_object", _all_gather_object))
        stack.enter_context(patch.object(dist, "gather_object", lambda *x: _gather_object(*x, folder=folder.path)))
        stack.enter_context(patch.object(dist, "broadcast_object_list"))
        algorithm, timer = nemo_rl.SFT(str(model)), Stopwatch(device)
        algorithm.trainer = SimpleNamespace(num_devices=min(ranks, 8))
        with timed("start"):
            topology = Topology(Layout(min(ranks, 8)), device)

            def build(spec: Any) -> MegatronPolicy:
                return MegatronPolicy(spec, topology, torch.float32, MemoryChoice(8192), 0, timer)

            layout, world = topology.layout, topology.world
            algorithm.join(RunContext(0, None, 2, 2, False, device, torch.float32, layout, world, timer, build), None)
            contents(algorithm)
            algorithm.configure_model()
        about = {"dtype": torch.float32, "root_device": device, "run": RunSettings(), "date": datetime.date.today()}
        saver = Saver(SimpleNamespace(folder=folder, world=world, background=topology.background, **about), algorithm)
        for step in (1, 2):  # the first also maps the memory of the copy
            with timed(f"write_{step}"):
                with timed(f"hold_{step}"):
                    saver.start(step, {"best": None}, {}, hurried=False)
                saver.wait()
        with timed("resume"):
            (checkpoint := Checkpoint(folder.checkpoint(2))).verify(world.map)
            checkpoints.restore(algorithm, checkpoint)
    append_rows(run / "metrics.jsonl", [seconds])
    signal.pause()  # so that its memory can be read
