"""The bytes that each rank needs. Parameters and their state are counted exactly; the rest is an estimate."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.data.store import Lengths
from nemo_rl.launch.machine import GIB, Machine
from nemo_rl.models import budgets
from nemo_rl.models.architecture import stored_shapes
from nemo_rl.models.parameters import head_weights, parameters, pipeline_depth, stage_layers
from nemo_rl.models.spec import MemoryChoice, ModelSpec
from nemo_rl.models.weight import Weight, vocabulary_shard_size

STATE = ("weights", "gradients", "optimizer", "reference", "heads", "other models")  # the parts that are exact
PARTS = (*STATE, "activations", "cache", "fragmentation", "runtime")
_FRAGMENTATION = 0.03  # of the tensors, on a GPU with expandable segments
_RUNTIME = {"cpu": int(0.6 * GIB), "cuda": 3 * GIB, "hpu": 3 * GIB}  # libraries, or the device's context and buffers


@dataclass(frozen=True)
class Layout:
    tensor: int
    pipeline: int
    sequence: bool


@dataclass(frozen=True)
class Estimate:
    algorithm: Algorithm
    machine: Machine
    layout: Layout
    lengths: Lengths
    rows: int  # of a step
    budget: int | None  # `batch.max_tokens`
    decodes: int = 0  # evaluation prompts
    chosen: MemoryChoice | None = None  # by default the fastest that the settings allow
    _states: dict[Any, Counter[str]] = field(default_factory=dict)  # kept for the estimates that are made from this one

    @cached_property
    def choice(self) -> MemoryChoice:
        return self.chosen or self.algorithm.model_spec().fastest_choice(self.machine.kind, self.budget)

    @property
    def replicas(self) -> int:
        return self.machine.devices * self.machine.nodes // (self.layout.tensor * self.layout.pipeline)

    @property
    def max_tokens(self) -> int:
        return self.choice.max_tokens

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
    def has_headroom(self) -> bool:
        return self.peak <= budgets.HEADROOM * self.machine.memory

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
        specs, key = list(self.algorithm.model_specs().values()), (self.layout, stage, self.choice.offload_reference)
        if key not in self._states:
            self._states[key] = self._all_state(specs, stage)
        parts = self._states[key] + Counter(runtime=_RUNTIME[self.machine.kind])
        parts["activations"] = max(self._activations(spec, stage) for spec in specs)
        if self.machine.kind != "cpu":
            parts["fragmentation"] = int(_FRAGMENTATION * (self._states[key].total() + parts["activations"]))
            # The CUDA graphs of decoding keep their logits throughout the run.
            parts["runtime"] += self._decoding_bytes(specs[0], 0) * (stage == self.layout.pipeline - 1)
        free = int(budgets.HEADROOM * self.machine.memory) - parts.total() + parts["activations"]
        parts["cache"] = self._cache(specs[0], stage, free, parts["gradients"] // len(specs))
        return parts

    def _all_state(self, specs: list[ModelSpec], stage: int) -> Counter[str]:
        parts = sum((self._state(spec, stage) for spec in specs), Counter[str]())
        others = [spec.teacher_spec for spec in specs]
        for classifier in self.algorithm.reward_manager.classifiers:
            others.append(classifier.model_spec(self.layout.tensor, self.layout.pipeline))
            parts["other models"] += 0 if others[-1] else classifier.parameters() * self._itemsize
        parts["other models"] += sum(self._state(spec, stage).total() for spec in others if spec)
        return parts

    def _state(self, spec: ModelSpec, stage: int) -> Counter[str]:
        size, parts = self._itemsize, Counter[str]()
        kept = spec.reference and not (self.choice.offload_reference and self.machine.kind != "cpu")
        for name, parameter in parameters(spec, stage, self.layout.pipeline).items():
            count = math.prod(parameter.weight.local_shape(self.layout.tensor))
            own = {"weights": count * (4 if parameter.head_state else size)}
            if parameter.trained:  # in fp32 the weight is its own master copy
                own |= {"gradients": 4 * count, "optimizer": (8 if size == 4 else 12) * count // self.replicas}
                parts["reference"] += kept * size * count // self.replicas
            parts.update({"heads": sum(own.values())} if name.startswith("heads.") else own)
        return parts

    @property
    def _per_prompt(self) -> int:
        """The episodes that share one."""
        return max(self.completions_per_row, 2 if self.algorithm.answers in ("paired", "ranked") else 1)

    @property
    def _longest_episode(self) -> int:
        return self.lengths.longest + self.algorithm.generation.max_new_tokens * bool(self.completions_per_row)

    @property
    def _micro_batch_tokens(self) -> float:
        """Of the largest. An episode is never split, and nor is a pair."""
        paired = self.algorithm.answers in ("paired", "ranked")
        longest = self._longest_episode + paired * (self.lengths.longest - self.lengths.prompt)
        depth = pipeline_depth(self._replica_tokens, self.max_tokens, self.layout.pipeline)
        return max(longest, min(self.max_tokens, self._replica_tokens / depth))

    def _kv_width(self, spec: ModelSpec) -> int:
        """The elements of a token's keys and values in one layer, on one rank."""
        a, ranks = spec.architecture, self.layout.tensor
        return 2 * a.head_size * max(len(a.attended(rank, ranks)[1]) for rank in range(ranks))

    def _activations(self, spec: ModelSpec, stage: int) -> int:
        a, layout, (row, trained), tokens = spec.architecture, self.layout, self.row_tokens, self._micro_batch_tokens
        span, frozen = stage_layers(spec, layout.pipeline)[stage], spec.model.frozen_layers(a.layers)
        layers = len(range(max(span.start, frozen), span.stop))
        recomputed = min(layers, self.choice.recomputed_layers)
        stream = tokens * a.hidden / (layout.tensor if layout.sequence else 1)
        attention = (4 * a.heads + 4 * a.kv_heads) * a.head_size
        layer = 4 * stream + tokens * (attention + (2 + a.gated) * a.ffn) / layout.tensor
        if self._per_prompt > 1:  # attention has a copy of a shared prompt's keys and values for each episode
            prompts = max(tokens * self.lengths.prompt / row, self.lengths.longest * bool(self.completions_per_row))
            layer += (tokens + self._per_prompt * prompts) * self._kv_width(spec)
        held = recomputed * stream + (layers - recomputed) * layer
        waiting = min(layout.pipeline - stage, self.micro_batches)  # micro-batches between their two passes
        total = self._itemsize * (waiting * held + (1 + bool(recomputed)) * layer)
        if stage == layout.pipeline - 1:
            logits = 4 * vocabulary_shard_size(a.vocabulary, layout.tensor) * tokens * trained / row
            lm_heads = spec.language + sum(head.logprobs for head in spec.heads)
            total += lm_heads * min(logits, budgets.KEPT_BYTES[self.machine.kind])
            total += bool(lm_heads) * min(logits, budgets.CHUNK_BYTES) * (bool(spec.teacher) + (self._itemsize == 2))
        return int(total)

    @property
    def _decoded_rows(self) -> int:
        """On one replica."""
        return math.ceil(max(self.rows * self.completions_per_row, self.decodes) / self.replicas)

    def _decoding_bytes(self, spec: ModelSpec, prefill_tokens: int) -> int:
        rows = self._decoded_rows * (1 + sum(head.vocabulary for head in spec.heads))
        return budgets.decoding_bytes(spec.architecture, rows, prefill_tokens, self._itemsize, self.layout.tensor)

    def _cache(self, spec: ModelSpec, stage: int, free: int, lent: int) -> int:
        """What decoding allocates. The KV cache takes what is `free`, but needs only room for one row."""
        if not self._decoded_rows:
            return 0
        generation, longest = self.algorithm.generation, self.lengths.longest + self.algorithm.generation.max_new_tokens
        token = len(stage_layers(spec, self.layout.pipeline)[stage]) * self._kv_width(spec) * self._itemsize
        working = self._decoding_bytes(spec, max(self.max_tokens, longest))
        room = min(free - working, budgets.HOST_CACHE_BYTES) if self.machine.kind == "cpu" else free - working
        wanted = self._decoded_rows * (self.lengths.prompt + generation.max_new_tokens)
        tokens = min(wanted, generation.max_cache_tokens or (room + lent) // token)
        return working + max(0, int(max(tokens, longest) * token) - lent)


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
