"""The engine's side of the `Policy` contract."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.mcore import attention, cpu, packing
from nemo_rl.mcore.divergence import Lesson
from nemo_rl.mcore.kernels import upload
from nemo_rl.mcore.model import Pack, Stage
from nemo_rl.mcore.optimizer import Optimizer
from nemo_rl.mcore.sampler import Sampler
from nemo_rl.mcore.start import Start
from nemo_rl.mcore.state import State
from nemo_rl.mcore.topology import Topology
from nemo_rl.models.tensors import TensorFiles
from nemo_rl.models.weight import Box
from nemo_rl.policy import Blueprint, FinalStates, Item, Loss, Output, Reply, Result, Sampling, Steer
from nemo_rl.stopwatch import Stopwatch

_Micro = tuple[list[int], Pack]  # the rows of a batch, and those rows packed
_Read = Callable[[list[int], dict[str, Tensor]], tuple[Tensor, Any]]  # gives a loss and a result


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
        max_tokens = max_tokens or blueprint.usual_max_tokens(topology.device.type)
        self._topology, self._max_tokens, self._stopwatch = topology, max_tokens, stopwatch
        self.workers = topology.world.size
        start = Start(blueprint, seed)
        topology.gather(None)  # a node may download for hours, and NCCL would wait for it only ten minutes
        with cpu.building(topology.device):
            self.stage = Stage(blueprint, topology, dtype)
            self.optimizer = Optimizer(self.stage)
        if blueprint.trained and not any(topology.gather(bool(self.optimizer.shards))):
            raise UserError("nothing is left to train: raise model.num_layers_unfrozen")
        self.state = State(self.stage, self.optimizer)
        self.state.begin(start)
        self._sampler = Sampler(self.stage, max_tokens)
        self._packed: dict[tuple[Any, ...], list[_Micro]] | None = None
        self._planned: tuple[Any, packing.Plan] = None, []
        taught = blueprint.teacher_blueprint
        self._teacher = taught and MegatronPolicy(taught, topology, dtype, max_tokens, seed, stopwatch)
        self._reference = None
        if blueprint.reference:
            home = torch.device("cpu") if blueprint.model.offload_reference else topology.device
            pinned = home.type == "cpu" and topology.device.type == "cuda"
            self._reference = [
                torch.empty_like(shard.values, device=home, pin_memory=pinned).copy_(shard.values)
                for shard in self.optimizer.shards
            ]

    def load(self, files: TensorFiles, prefix: str) -> None:
        """Take every weight that `files` has under `prefix`, and no optimizer state."""

        def fill(box: Box) -> None:
            if prefix + box.name in files:
                files.fill(box._replace(name=prefix + box.name))

        self.state.begin(fill, padding=False)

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
                for rows, values in self._run(self._micro_batches(part)):
                    mine.append((np.add(rows, first), values))
                first += len(part)
        ours = [(rows, {name: x.cpu().numpy() for name, x in values.items()}) for rows, values in mine]
        mask = whole.mask.numpy()
        output: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(mask.shape, np.float32))
        for share in self._topology.gather(ours if self._topology.speaks else []):
            for rows, values in share:
                within, columns = mask[rows].nonzero()
                for name, flat in values.items():
                    output[name][rows[within], columns] = flat
        return Output({name: torch.from_numpy(array) for name, array in output.items()})

    def update(self, batch: Batch, loss: Loss, lr: float, head_lr: float | None = None) -> dict[str, float]:
        with self._stopwatch("backward"), torch.enable_grad():
            self.optimizer.zero()
            shares = self._losses(batch, loss)
        with self._stopwatch("optimizer"):
            metrics = self._total(shares | {"grad_norm": self.optimizer.reduce()})
            metrics["grad_norm"] = math.sqrt(metrics["grad_norm"])
            if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                self.optimizer.step(lr, lr if head_lr is None else head_lr, metrics["grad_norm"])
        return metrics | packing.measures(batch.episodes, self._plan(batch), self._max_tokens)

    @torch.no_grad()
    def evaluate(self, batch: Batch, loss: Loss) -> dict[str, float]:
        return self._total(self._losses(batch, loss))

    def average(self, batch: Batch, function: Callable[[FinalStates], Tensor], every: int) -> np.ndarray:
        return self._average(batch, lambda hidden, _: function(self.stage.final_states(hidden)), every)

    @torch.no_grad()
    def measure_head_inputs(self, batch: Batch) -> None:
        def moments(hidden: Tensor, tokens: Tensor) -> Tensor:
            embeddings = self.stage.vocabulary.embed(tokens, self.stage.output_weight).double()
            return torch.stack([hidden.double() ** 2, embeddings, embeddings**2], 1)

        means = self._average(batch, moments, 1)
        if self._topology.pipeline.last:
            self.stage.heads.scales.fit(*torch.from_numpy(means))

    @torch.no_grad()
    def _average(self, batch: Batch, function: Callable[[Tensor, Tensor], Tensor], every: int) -> np.ndarray:
        """`function` takes some final hidden states and their chosen tokens, few enough to make logits for."""
        # Episodes start at other offsets, so that the first token of each is not always among them.
        wanted = [(np.arange(len(e.actions)) + number) % every == 0 for number, e in enumerate(batch.episodes)]
        sums, device = [], self._topology.device
        for rows, hidden in self._hidden_states(batch):
            if not len(places := np.flatnonzero(np.concatenate([wanted[row] for row in rows]))):
                continue
            tokens = np.concatenate([batch.episodes[row].tokens[batch.episodes[row].chosen] for row in rows])
            states, chosen = hidden[upload(places, device)], upload(tokens[places], device)
            for chunk in self.stage.vocabulary.chunks(states, 8 * self._topology.tensor.size):
                sums.append(function(states[chunk], chosen[chunk]).double().sum(0))
        own = torch.stack(sums).sum(0).cpu().numpy() if sums and self._topology.speaks else 0
        return np.asarray(sum(self._topology.gather(own))) / sum(mask.sum() for mask in wanted)

    @torch.no_grad()
    def largest_weight(self) -> float:
        extremes = [end.abs() for shard in self.optimizer.shards for end in shard.master.aminmax()]
        return float(np.max(self._topology.gather(torch.stack([self._zero(), *extremes]).max().item())))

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

        shares = self._schedule(self._taught(batch) if self._teacher else self._micro_batches(batch), read)
        if not (shares and self._topology.speaks):
            return {}
        return {name: torch.stack([share[name] for share in shares]).sum() for name in shares[0]}

    def _taught(self, batch: Batch) -> list[_Micro]:
        """The micro-batches, each with its lesson. The teacher's are planned alike, so they have the same rows."""
        teacher, settings = self._teacher, self.stage.blueprint.teacher
        assert teacher and settings
        with self._stopwatch("teacher"), torch.no_grad():
            taught = teacher._hidden_states(batch)
        lessons = (Lesson(settings, hidden, teacher.stage.output_weight) for _, hidden in taught)
        return [(rows, replace(pack, lesson=next(lessons, None))) for rows, pack in self._micro_batches(batch)]

    def _hidden_states(self, batch: Batch) -> list[tuple[list[int], Tensor]]:
        """On the last stage: the rows of each of this replica's micro-batches, and their final hidden states."""
        results = self._run([(rows, replace(pack, hidden_only=True)) for rows, pack in self._micro_batches(batch)])
        return [(rows, values["hidden"]) for rows, values in results]

    def _run(self, micro_batches: list[_Micro]) -> list[tuple[list[int], dict[str, Tensor]]]:
        return self._schedule(micro_batches, lambda rows, values: (self._zero(), (rows, values)))

    def _total(self, shares: dict[str, Tensor]) -> dict[str, float]:
        values = torch.stack([x.float() for x in shares.values()]).tolist() if shares else []
        totals: dict[str, float] = defaultdict(float)
        for share in self._topology.gather(dict(zip(shares, values, strict=True))):
            for name, value in share.items():
                totals[name] += value
        return dict(totals)

    def _schedule(self, micro_batches: list[_Micro], read: _Read) -> list[Any]:
        """Run this replica's micro-batches through Megatron's schedule. Only the last stage has results."""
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
        micro_batches = [(rows, self._pack(batch, rows)) for rows in self._plan(batch)[topology.data.rank]]
        if self._packed is not None:
            self._packed[key] = micro_batches
        return micro_batches

    def _plan(self, batch: Batch) -> packing.Plan:
        if self._planned[0] is not batch.episodes:
            replicas, stages = self._topology.data.size, self._topology.pipeline.size
            self._planned = batch.episodes, packing.plan(batch.episodes, self._max_tokens, replicas, stages)
        return self._planned[1]

    def _pack(self, batch: Batch, rows: list[int]) -> Pack:
        topology, device = self._topology, self._topology.device
        episodes = [batch.episodes[row] for row in rows]
        run, states = packing.pack(episodes, topology.tensor.size if topology.sequence_parallel else 1)
        return Pack(
            tokens=upload(run.tokens, device),
            positions=upload(run.positions, device),
            attend=attention.over(run.segments, self.stage.flash, device, self.stage.windows),
            states=upload(states, device),
            chosen=upload(np.concatenate([episode.tokens[episode.chosen] for episode in episodes]), device),
            reused=self._packed is not None,
        )
