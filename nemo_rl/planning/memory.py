"""The bytes that each rank needs. Parameters and their state are counted exactly; the rest is an estimate."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.data.store import Lengths
from nemo_rl.launch.machine import GIB, Machine
from nemo_rl.models import budgets
from nemo_rl.models.architecture import stored_shapes
from nemo_rl.models.parameters import head_weights, parameters, pipeline_depth, stage_layers
from nemo_rl.models.spec import ModelSpec
from nemo_rl.models.weight import Weight, vocabulary_shard_size

PARTS = ("weights", "gradients", "optimizer", "reference", "heads", "other models", "activations", "cache", "runtime")
_RUNTIME = {"cpu": int(0.6 * GIB), "cuda": 3 * GIB, "hpu": 3 * GIB}  # libraries, or the device's context and buffers


@dataclass(frozen=True)
class Layout:
    tensor: int
    pipeline: int
    sequence: bool
    recompute: bool


@dataclass(frozen=True)
class Estimate:
    algorithm: Algorithm
    machine: Machine
    layout: Layout
    lengths: Lengths
    rows: int  # of a step
    budget: int | None  # `batch.max_tokens`
    decodes: int = 0  # evaluation prompts

    @property
    def replicas(self) -> int:
        return self.machine.devices * self.machine.nodes // (self.layout.tensor * self.layout.pipeline)

    @property
    def max_tokens(self) -> int:
        return self.budget or self.algorithm.model_spec().usual_max_tokens(self.machine.kind)

    @property
    def completions_per_row(self) -> int:
        """Sampled for each row."""
        return getattr(self.algorithm.settings, "group_size", 1) if self.algorithm.samples else 0

    @cached_property
    def row_tokens(self) -> tuple[float, float]:
        """A row's tokens, with a shared prompt once, and those of them that are trained."""
        sampled = self.completions_per_row * self.algorithm.generation.max_new_tokens
        return max(self.lengths.tokens, self.lengths.prompt + sampled), max(self.lengths.trained, sampled)

    @property
    def _replica_tokens(self) -> float:
        """Of one update."""
        return self.row_tokens[0] * max(1, self.rows / self.algorithm.passes[1] / self.replicas)

    @property
    def micro_batches(self) -> int:
        """On each replica, in one update."""
        episodes = math.ceil(self.rows * max(1, self.completions_per_row) / self.algorithm.passes[1] / self.replicas)
        least = pipeline_depth(self._replica_tokens, self.max_tokens, self.layout.pipeline)
        return min(episodes, max(least, math.ceil(self._replica_tokens / self.max_tokens)))

    @property
    def _itemsize(self) -> int:
        return 4 if self.machine.precision == "32-true" else 2

    @cached_property
    def stages(self) -> list[Counter[str]]:
        """Bytes by part, for a rank of each pipeline stage."""
        return [self._stage(stage) for stage in range(self.layout.pipeline)]

    def total(self, stage: Counter[str]) -> int:
        """Decoding and training take turns. On a CPU the export's file comes on top, as freed memory is kept."""
        saving = min(budgets.FILE_BYTES, self.export_bytes) if self.machine.kind == "cpu" else 0
        return stage.total() - min(stage["activations"], stage["cache"]) + saving

    @property
    def peak(self) -> int:
        return max(map(self.total, self.stages))

    @property
    def fits(self) -> bool:
        return self.peak <= self.machine.memory

    @cached_property
    def export_bytes(self) -> int:
        """In fp32, which any export may need."""
        spec = self.algorithm.model_spec()
        a = spec.architecture
        heads = head_weights(spec.heads * bool(self.algorithm.head_settings), a.hidden, a.vocabulary)
        steered_output = a.vocabulary * a.hidden * any(head.tied for head in spec.heads)
        return 4 * (_elements(a.weights(spec.language)) + steered_output + _elements(heads))

    @property
    def checkpoint_bytes(self) -> int:
        return sum(
            (12 * parameter.trained + 4 * parameter.head_state)
            * sum(map(math.prod, parameter.weight.shapes().values()))
            for spec in self.algorithm.model_specs().values()
            for parameter in parameters(spec, 0, 1).values()
        )

    def _stage(self, stage: int) -> Counter[str]:
        parts, specs = Counter(runtime=_RUNTIME[self.machine.kind]), list(self.algorithm.model_specs().values())
        for spec in specs:
            parts.update(self._state(spec, stage))
        others = [spec.teacher_spec for spec in specs]
        for classifier in self.algorithm.reward_manager.classifiers:
            others.append(classifier.model_spec(self.layout.tensor, self.layout.pipeline))
            parts["other models"] += 0 if others[-1] else classifier.parameters() * self._itemsize
        parts["other models"] += sum(self._state(spec, stage).total() for spec in others if spec)
        parts["activations"] = max(self._activations(spec, stage) for spec in specs)
        parts["cache"] = self._cache(specs[0], stage, self.machine.memory - parts.total() + parts["activations"])
        return parts

    def _state(self, spec: ModelSpec, stage: int) -> Counter[str]:
        size, parts = self._itemsize, Counter[str]()
        kept = spec.reference and not (spec.model.offload_reference and self.machine.kind != "cpu")
        for name, parameter in parameters(spec, stage, self.layout.pipeline).items():
            count = math.prod(parameter.weight.local_shape(self.layout.tensor))
            own = {"weights": count * (4 if parameter.head_state else size)}
            if parameter.trained:  # in fp32 the weight is its own master copy
                own |= {"gradients": 4 * count, "optimizer": (8 if size == 4 else 12) * count // self.replicas}
                parts["reference"] += kept * size * count // self.replicas
            parts.update({"heads": sum(own.values())} if name.startswith("heads.") else own)
        return parts

    def _activations(self, spec: ModelSpec, stage: int) -> int:
        a, layout, (row, trained) = spec.architecture, self.layout, self.row_tokens
        longest = self.lengths.longest + self.algorithm.generation.max_new_tokens * bool(self.completions_per_row)
        tokens = max(self._replica_tokens / self.micro_batches, longest)
        span, frozen = stage_layers(spec, layout.pipeline)[stage], spec.model.frozen_layers(a.layers)
        layers = len(range(max(span.start, frozen), span.stop))
        stream = a.hidden / (layout.tensor if layout.sequence else 1)
        attention = (4 * a.heads + 4 * a.kv_heads) * a.head_size
        layer = 4 * stream + (attention + (2 + a.gated) * a.ffn) / layout.tensor
        held = layers * stream if layout.recompute else layers * layer
        waiting = min(layout.pipeline - stage, self.micro_batches)  # micro-batches between their two passes
        total = self._itemsize * tokens * (waiting * held + (1 + layout.recompute) * layer)
        logit_bytes = 4 * vocabulary_shard_size(a.vocabulary, layout.tensor)
        if stage == layout.pipeline - 1:
            logits, lm_heads = logit_bytes * tokens * trained / row, spec.language + sum(h.logprobs for h in spec.heads)
            total += lm_heads * min(logits, budgets.KEPT_BYTES[self.machine.kind])
            total += bool(lm_heads) * min(logits, budgets.CHUNK_BYTES) * (bool(spec.teacher) + (self._itemsize == 2))
        return int(total)

    def _cache(self, spec: ModelSpec, stage: int, free: int) -> int:
        a, generation = spec.architecture, self.algorithm.generation
        rows = math.ceil(max(self.rows * self.completions_per_row, self.decodes) / self.replicas)
        rows = min(rows, budgets.MAX_DECODE_ROWS * self.layout.pipeline)
        heads = max(len(a.attended(rank, self.layout.tensor)[1]) for rank in range(self.layout.tensor))
        token = 2 * len(stage_layers(spec, self.layout.pipeline)[stage]) * heads * a.head_size * self._itemsize
        slot = token * (self.lengths.longest + generation.max_new_tokens)
        room = budgets.HOST_CACHE_BYTES if self.machine.kind == "cpu" else free // 2
        room = generation.max_cache_tokens * token if generation.max_cache_tokens else room
        slots = min(rows, max(1, room // slot))
        logits = 4 * a.vocabulary * (2 + 2 * sum(head.vocabulary for head in spec.heads)) // self.layout.pipeline
        return slots * (slot + logits * (stage == self.layout.pipeline - 1))


def _elements(table: dict[str, Weight]) -> int:
    return sum(map(math.prod, stored_shapes(table).values()))


def assumed_lengths(algorithm: Algorithm, max_length: int | None) -> Lengths:
    """With no data to read: episodes as long as `data.max_length`, or else 1,024 tokens, and half of each a prompt."""
    length = min(max_length or 1024, algorithm.context_length)
    if not algorithm.answers:
        prompt = max(1, length - algorithm.generation.max_new_tokens)
        return Lengths(prompt, prompt, 0, prompt)
    trained = length / 2 * (2 if algorithm.answers in ("paired", "ranked") else 1)
    return Lengths(length / 2, length / 2 + trained, trained, length)
