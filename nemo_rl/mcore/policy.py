"""The engine's side of the `Policy` contract."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.mcore import attention, cpu, packing
from nemo_rl.mcore.kernels import upload
from nemo_rl.mcore.model import Pack, Stage
from nemo_rl.mcore.optimizer import Optimizer
from nemo_rl.mcore.sampler import Sampler
from nemo_rl.mcore.start import Start
from nemo_rl.mcore.state import State
from nemo_rl.mcore.topology import Topology
from nemo_rl.policy import Blueprint, Item, Loss, Output, Reply, Result, Sampling, Steer
from nemo_rl.stopwatch import Stopwatch

_Micro = tuple[list[int], Pack]  # the rows of a batch, and those rows packed
_Read = Callable[[list[int], dict[str, Tensor]], tuple[Tensor, Any]]  # gives a loss and a result


def _default_max_tokens(blueprint: Blueprint, device: torch.device) -> int:
    """Enough to keep a GPU busy. A CPU needs far fewer, so there it is what keeps the logits near 384 MiB."""
    if device.type != "cpu":
        return 8192
    products = 1 + sum(head.vocabulary for head in blueprint.heads)
    return min(2048, max(512, (384 << 20) // (4 * products * blueprint.source.architecture.vocabulary)))


class MegatronPolicy:
    def __init__(
        self,
        blueprint: Blueprint,
        topology: Topology,
        dtype: torch.dtype,
        max_tokens: int | None,
        seed: int,
        stopwatch: Stopwatch,
    ) -> None:
        max_tokens = max_tokens or _default_max_tokens(blueprint, topology.device)
        self._topology, self._max_tokens, self._stopwatch = topology, max_tokens, stopwatch
        self.workers = topology.world.size
        start = Start(blueprint, seed)
        with cpu.building(topology.device):
            self.stage = Stage(blueprint, topology, dtype)
            self.optimizer = Optimizer(self.stage)
        if blueprint.trained and not any(topology.gather(bool(self.optimizer.shards))):
            raise UserError("nothing is left to train: raise model.num_layers_unfrozen")
        self.state = State(self.stage, self.optimizer)
        self.state.begin(start)
        self._sampler = Sampler(self.stage, max_tokens)
        self._packed: dict[tuple[Any, ...], list[_Micro]] | None = None
        self._reference = None
        if blueprint.reference:
            home = torch.device("cpu") if blueprint.model.offload_reference else topology.device
            pinned = home.type == "cpu" and topology.device.type == "cuda"
            self._reference = [
                torch.empty_like(shard.values, device=home, pin_memory=pinned).copy_(shard.values)
                for shard in self.optimizer.shards
            ]

    def generate(self, prompts: Sequence[np.ndarray], sampling: Sampling, steer: Steer | None = None) -> list[Reply]:
        with self._stopwatch("generation"):
            return self._sampler.generate(prompts, sampling, steer)

    @torch.no_grad()
    def score(self, parts: Sequence[Batch], reference: bool = False) -> Output:
        if reference and self._reference is None:
            raise ValueError("this policy was built with no reference")
        whole = Batch.of([episode for part in parts for episode in part.episodes])
        mine, first = [], 0
        with self._stopwatch("scoring"), self.optimizer.swapped(self._reference or []) if reference else nullcontext():
            for part in parts:
                for rows, values in self._schedule(part, lambda rows, values: (self._zero(), (rows, values))):
                    mine.append((np.add(rows, first), values))
                first += len(part)
        mine = [(rows, {name: x.cpu().numpy() for name, x in values.items()}) for rows, values in mine]
        mask = whole.mask.numpy()
        output: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(mask.shape, np.float32))
        for share in self._topology.gather(mine if self._topology.speaks else []):
            for rows, values in share:
                within, columns = mask[rows].nonzero()
                for name, flat in values.items():
                    output[name][rows[within], columns] = flat
        return Output({name: torch.from_numpy(array) for name, array in output.items()})

    def update(self, batch: Batch, loss: Loss, lr: float) -> dict[str, float]:
        with self._stopwatch("backward"), torch.enable_grad():
            self.optimizer.zero()
            shares = self._losses(batch, loss)
        with self._stopwatch("optimizer"):
            metrics = self._total(shares | {"grad_norm": self.optimizer.reduce()})
            metrics["grad_norm"] = math.sqrt(metrics["grad_norm"])
            if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                self.optimizer.step(lr, metrics["grad_norm"])
        return metrics

    @torch.no_grad()
    def evaluate(self, batch: Batch, loss: Loss) -> dict[str, float]:
        return self._total(self._losses(batch, loss))

    @torch.no_grad()
    def move_targets(self, rate: float) -> None:
        with self._stopwatch("optimizer"):
            for target, trained in self.stage.heads.targets():
                target.lerp_(trained.float(), rate)

    @contextmanager
    def reusing(self) -> Iterator[None]:
        self._packed = {}
        try:
            yield
        finally:
            self._packed = None

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self._topology.map(function, items)

    def _zero(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros((), dtype=dtype, device=self._topology.device)

    def _losses(self, batch: Batch, loss: Loss) -> dict[str, Tensor]:
        """This rank's share of the loss and of its metrics."""

        def read(rows: list[int], values: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
            micro = batch.share(rows, self._topology.device)
            value, metrics = loss(micro, Output({name: micro.pad(flat) for name, flat in values.items()}))
            return value, {name: x.detach() for name, x in (metrics | {"loss": value}).items()}

        shares = self._schedule(batch, read)
        if not (shares and self._topology.speaks):
            return {}
        return {name: torch.stack([share[name] for share in shares]).sum() for name in shares[0]}

    def _total(self, shares: dict[str, Tensor]) -> dict[str, float]:
        values = torch.stack([x.float() for x in shares.values()]).tolist() if shares else []
        totals: dict[str, float] = defaultdict(float)
        for share in self._topology.gather(dict(zip(shares, values, strict=True))):
            for name, value in share.items():
                totals[name] += value
        return dict(totals)

    def _schedule(self, batch: Batch, read: _Read) -> list[Any]:
        """Run this replica's micro-batches through Megatron's schedule. Only the last stage has results."""
        micro_batches = self._micro_batches(batch)
        if not micro_batches:
            return []
        training = torch.is_grad_enabled()

        def forward(queue: Iterator[_Micro], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            rows, pack = next(queue)
            with self._stopwatch("forward") if training else nullcontext():
                output, result = model(pack), None
                if isinstance(output, dict):
                    output, result = read(rows, output)
            return output, lambda loss: (loss, self._zero(torch.int32), result)

        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(micro_batches),
            model=[self.optimizer.model],
            num_microbatches=len(micro_batches),
            seq_length=self._topology.tensor.size,  # unused, since stages tell each other their shapes
            micro_batch_size=1,
            forward_only=not training,
        )

    def _micro_batches(self, batch: Batch) -> list[_Micro]:
        key, topology = tuple(batch.episodes), self._topology
        if self._packed and key in self._packed:
            return self._packed[key]
        plans = packing.plan(batch.episodes, self._max_tokens, topology.data.size, topology.pipeline.size)
        micro_batches = [(rows, self._pack(batch, rows)) for rows in plans[topology.data.rank]]
        if self._packed is not None:
            self._packed[key] = micro_batches
        return micro_batches

    def _pack(self, batch: Batch, rows: list[int]) -> Pack:
        topology, device = self._topology, self._topology.device
        episodes = [batch.episodes[row] for row in rows]
        run, states = packing.pack(episodes, topology.tensor.size if topology.sequence_parallel else 1)
        return Pack(
            tokens=upload(run.tokens, device),
            positions=upload(run.positions, device),
            attend=attention.over(run.segments, self.stage.flash, device),
            states=upload(states, device),
            chosen=upload(np.concatenate([episode.tokens[episode.chosen] for episode in episodes]), device),
            reused=self._packed is not None,
        )
