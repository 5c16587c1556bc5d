"""The engine's side of the `Policy` contract."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.engine.generate.sampler import Decoder
from nemo_rl.engine.model.divergence import TeacherOutputs
from nemo_rl.engine.model.stage import Stage
from nemo_rl.engine.model.weight_init import WeightInit
from nemo_rl.engine.parallel import megatron_on_cpu
from nemo_rl.engine.parallel.topology import Topology
from nemo_rl.engine.train import packing, routes
from nemo_rl.engine.train.optimizer import Optimizer
from nemo_rl.engine.train.out_of_memory import MemoryGuard, leaner
from nemo_rl.engine.train.schedule import Schedule, Scheduled
from nemo_rl.engine.train.state import State
from nemo_rl.errors import UserError
from nemo_rl.models.spec import MemoryChoice, ModelSpec
from nemo_rl.models.tensors import TensorFiles
from nemo_rl.models.weight import TensorSlice
from nemo_rl.types.batch import Batch, Ragged
from nemo_rl.types.context import Timer
from nemo_rl.types.policy import Loss, Output
from nemo_rl.types.ranks import Replicas
from nemo_rl.types.sampler import CacheDemand, FinalStates, Sampler, Sampling


class MegatronPolicy:
    def __init__(
        self,
        spec: ModelSpec,
        topology: Topology,
        dtype: torch.dtype,
        memory: MemoryChoice,
        seed: int,
        timer: Timer,
        student: ModelSpec | None = None,
    ) -> None:
        """A teacher plans its micro-batches as its `student` does."""
        self._topology, self._world, self._timer = topology, topology.world, timer
        self._guard = MemoryGuard(topology)
        init = WeightInit(spec, seed)
        self._world.barrier()  # a node may download for hours, and NCCL would wait for it only ten minutes
        with megatron_on_cpu.building(topology.device):
            self.stage = Stage(spec, topology, dtype)
            self.optimizer = Optimizer(self.stage, timer, self._guard.before_reduction)
        if spec.trained and not any(self._world.gather(bool(self.optimizer.shards))):
            raise UserError("nothing is left to train: raise model.num_layers_unfrozen")
        self.state = State(self.stage, self.optimizer)
        self.state.begin(init.fill)
        self._decoder = Decoder(self.stage, memory.max_tokens, self.optimizer.gradient_buffers)
        cost = packing.attention_cost((student or spec).architecture)
        self._schedule = Schedule(self.stage, self.optimizer.model, memory, timer, cost, self._decoder.routes)
        teacher = spec.teacher_spec
        self._teacher = MegatronPolicy(teacher, topology, dtype, memory, seed, timer, spec) if teacher else None
        copy = self.stage.kernels.offloaded if memory.offload_reference else torch.clone
        self._reference = [copy(shard.values) for shard in self.optimizer.shards] if spec.reference else None

    @property
    def updates(self) -> int:
        return self.optimizer.updates

    def load(self, files: TensorFiles, prefix: str) -> None:
        """Take every weight that `files` has under `prefix`, and no optimizer state."""

        def fill(piece: TensorSlice) -> None:
            if prefix + piece.name in files:
                files.fill(piece._replace(name=prefix + piece.name))

        self.state.begin(fill, padding=False)

    @property
    def replicas(self) -> Replicas:
        return self._topology.replicas

    @contextmanager
    def decoding(self, sampling: Sampling, demand: CacheDemand) -> Iterator[Sampler]:
        with self._timer("generation"), self._decoder.open(sampling, demand) as sampler:
            yield sampler

    @torch.no_grad()
    def score(self, minibatches: Sequence[Batch], reference: bool = False) -> Batch:
        if reference and self._reference is None:
            raise ValueError("this policy was built with no reference")
        whole = Batch.of([episode for minibatch in minibatches for episode in minibatch.episodes])
        results, first = [], 0
        with self._timer("scoring"), self.optimizer.swapped(self._reference or []) if reference else nullcontext():
            for minibatch in minibatches:
                scheduled = self._schedule.plan(minibatch)[1]
                outputs = self._schedule.outputs(_rerouted(scheduled, replayed=None) if reference else scheduled)
                results += [([first + row for row in rows], values) for rows, values in outputs]
                first += len(minibatch)
        own: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        for rows, values in results if self._topology.is_output_rank else ():
            ends = np.cumsum([whole.episodes[row].num_trained for row in rows])
            for name, flat in values.items():
                own[name].update(zip(rows, np.split(flat.float().cpu().numpy(), ends[:-1]), strict=True))
        zeros = np.zeros(whole.width, np.float32)
        for name in max(self._world.gather(list(own)), key=len):
            by_row = self._world.share_arrays(own[name])
            whole = whole.add(
                **{name: Ragged(by_row.get(row, zeros[: e.num_trained]) for row, e in enumerate(whole.episodes))}
            )
        return whole

    def update(self, batch: Batch, loss: Loss, lr: float, head_lr: float | None = None) -> dict[str, float]:
        def forward_and_backward() -> tuple[packing.Plan, dict[str, Tensor]]:
            self.optimizer.zero()
            plan, scheduled = self._schedule.plan(batch)
            if not self.stage.architecture.experts:
                return plan, self._losses(batch, scheduled, loss)
            scheduled = _rerouted(scheduled, balancing=self._balancing(scheduled))
            terms = self._losses(batch, scheduled, loss)
            return plan, terms | routes.terms(self.stage, routes.totals(self.stage, [x.routing for _, x in scheduled]))

        with self._timer("backward"), torch.enable_grad():
            while not (done := self._guard.attempt(forward_and_backward)):
                longest = max(episode.packed_length for episode in batch.episodes)
                memory = leaner(self._schedule.memory, longest, len(self.stage.span))
                for policy in filter(None, (self, self._teacher)):
                    policy._schedule.change_memory(memory)
        plan, terms = done
        with self._timer("optimizer"):
            metrics = {"loss": 0.0} | self._sum_over_ranks(terms | {"grad_norm": self.optimizer.squared_norm()})
            metrics = routes.finished(metrics) | {"grad_norm": math.sqrt(metrics["grad_norm"])}
            if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                self.optimizer.step(lr, lr if head_lr is None else head_lr, metrics["grad_norm"])
        return metrics | self._schedule.metrics(batch, plan)

    @torch.no_grad()
    def _balancing(self, scheduled: list[Scheduled]) -> Tensor | None:
        """The loss is not a sum over tokens, so a first pass counts the loads of the whole update."""
        if not self.stage.spec.model.balancing_weight:
            return None
        counted = [Scheduled(rows, replace(x, hidden_only=True)) for rows, x in _rerouted(scheduled)]
        self._schedule.outputs(counted)
        return routes.balancing(self.stage, routes.totals(self.stage, [x.routing for _, x in counted]))

    @torch.no_grad()
    def evaluate(self, batch: Batch, loss: Loss) -> dict[str, float]:
        return self._sum_over_ranks(self._losses(batch, self._schedule.plan(batch)[1], loss))

    def average(self, batch: Batch, function: Callable[[FinalStates], Tensor], every: int) -> np.ndarray:
        return self._average(batch, lambda hidden, _: function(self.stage.final_states(hidden)), every)

    @torch.no_grad()
    def measure_head_inputs(self, batch: Batch) -> None:
        def moments(hidden: Tensor, labels: Tensor) -> Tensor:
            embeddings = self.stage.vocabulary.embed(labels, self.stage.output_weight).double()
            return torch.stack([hidden.double() ** 2, embeddings, embeddings**2], 1)

        means = self._average(batch, moments, 1)
        if self._topology.pipeline.last:
            self.stage.heads.scales.fit(*torch.from_numpy(means))

    @torch.no_grad()
    def _average(self, batch: Batch, function: Callable[[Tensor, Tensor], Tensor], every: int) -> np.ndarray:
        """`function` takes some final hidden states and their labels, few enough to make logits for."""
        # Episodes start at other offsets, so that the first token of each is not always among them.
        wanted = [(np.arange(e.num_trained) + number) % every == 0 for number, e in enumerate(batch.episodes)]
        sums, upload = [], self.stage.kernels.upload
        for rows, hidden in self._hidden_states(batch, whole=True).items():
            if not len(indices := np.flatnonzero(np.concatenate([wanted[row] for row in rows]))):
                continue
            labels = upload(np.concatenate([batch.episodes[row].labels for row in rows])[indices])
            states = hidden[upload(indices)]
            for chunk in self.stage.vocabulary.chunks(states, 8 * self._topology.tensor.size):
                sums.append(function(states[chunk], labels[chunk]).double().sum(0))
        own = torch.stack(sums).sum(0).cpu().numpy() if sums and self._topology.is_output_rank else 0
        return np.asarray(sum(self._world.gather(own))) / sum(mask.sum() for mask in wanted)

    @torch.no_grad()
    def largest_weight(self) -> float:
        extremes = [end.abs() for shard in self.optimizer.shards for end in shard.master.aminmax()]
        return float(np.max(self._world.gather(torch.stack(extremes).max().item() if extremes else 0.0)))

    @torch.no_grad()
    def move_targets(self, fraction: float) -> None:
        with self._timer("optimizer"):
            for target, trained in self.stage.heads.targets():
                target.lerp_(trained.float(), fraction)

    @contextmanager
    def reusing(self) -> Iterator[None]:
        with self._schedule.reusing():
            yield
        self._decoder.routes.clear()  # no checkpoint has them, so no later step may use them

    def _losses(self, batch: Batch, scheduled: list[Scheduled], loss: Loss) -> dict[str, Tensor]:
        """This rank's terms of the loss and of its metrics."""

        def read(rows: list[int], values: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
            part = batch.micro_batch(rows, self._topology.device)
            value, metrics = loss(part, Output({name: part.pad(flat) for name, flat in values.items()}))
            return value, {name: x.detach() for name, x in (metrics | {"loss": value}).items()}

        terms = self._schedule.run(self._with_teacher(batch, scheduled) if self._teacher else scheduled, read)
        if not (terms and self._topology.is_output_rank):
            return {}
        return {name: torch.stack([term[name] for term in terms]).sum() for name in terms[0]}

    def _with_teacher(self, batch: Batch, scheduled: list[Scheduled]) -> list[Scheduled]:
        """The teacher's micro-batches are planned alike, so they have the same rows."""
        teacher, settings = self._teacher, self.stage.spec.teacher
        assert teacher and settings
        with self._timer("teacher"), torch.no_grad():
            hidden = teacher._hidden_states(batch)
        outputs = {rows: TeacherOutputs(settings, x, teacher.stage.output_weight) for rows, x in hidden.items()}
        return [Scheduled(rows, replace(x, teacher_outputs=outputs.get(tuple(rows)))) for rows, x in scheduled]

    def _hidden_states(self, batch: Batch, whole: bool = False) -> dict[tuple[int, ...], Tensor]:
        """On the last stage: the final hidden states of each of this replica's micro-batches, by its rows.

        They are this context rank's part, unless `whole`.
        """
        scheduled = [Scheduled(rows, replace(x, hidden_only=True)) for rows, x in self._schedule.plan(batch)[1]]
        shards = {tuple(rows): x.label_shard for rows, x in scheduled}
        found = {tuple(rows): values["hidden"] for rows, values in self._schedule.outputs(scheduled)}
        return {rows: shards[rows].gather(x) for rows, x in found.items()} if whole else found

    def _sum_over_ranks(self, terms: dict[str, Tensor]) -> dict[str, float]:
        values = torch.stack([x.float() for x in terms.values()]).tolist() if terms else []
        totals: dict[str, float] = defaultdict(float)
        for theirs in self._world.gather(dict(zip(terms, values, strict=True))):
            for name, value in theirs.items():
                totals[name] += value
        return dict(totals)


def _rerouted(scheduled: list[Scheduled], **changes: Any) -> list[Scheduled]:
    """The same micro-batches, with their routers' statistics empty."""
    return [
        Scheduled(rows, replace(x, routing=replace(x.routing, taken={}, statistics={}, **changes)))
        for rows, x in scheduled
    ]
