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
from nemo_rl.models.layout import Layout
from nemo_rl.models.parameters import head_weights, is_head_state, parameters, pipeline_depth, stage_layers, whole_table
from nemo_rl.models.spec import MemoryChoice, ModelSpec
from nemo_rl.models.table import stored_shapes, weights
from nemo_rl.models.weight import Weight, vocabulary_shard_size

STATE = ("weights", "gradients", "optimizer", "reference", "heads", "other models")  # the parts that are exact
PARTS = (*STATE, "activations", "cache", "fragmentation", "runtime")
_FRAGMENTATION = 0.03  # of the tensors, on a GPU with expandable segments
_RUNTIME = {"cpu": int(0.6 * GIB), "cuda": 3 * GIB, "hpu": 3 * GIB}  # libraries, or the device's context and buffers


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
    _states: dict[Any, Any] = field(default_factory=dict)  # kept for the estimates that are made from this one

    @cached_property
    def choice(self) -> MemoryChoice:
        return self.chosen or self.algorithm.model_spec().fastest_choice(self.machine.kind, self.budget)

    @property
    def ranks(self) -> int:
        return self.machine.devices * self.machine.nodes

    @property
    def copies(self) -> int:
        """Of the dense weights. Each decodes as a replica."""
        return self.ranks // self.layout.model_ranks

    @property
    def replicas(self) -> int:
        """That training divides the rows among."""
        return self.copies // self.layout.context

    def layers(self, spec: ModelSpec, stage: int) -> list[int]:
        return [layer for chunk in stage_layers(spec, self.layout, stage) for layer in chunk]

    def table(self, spec: ModelSpec) -> dict[str, Weight]:
        if (key := (spec.pretrained.label, spec.heads, spec.language, spec.trained)) not in self._states:
            self._states[key] = whole_table(spec)
        return self._states[key]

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
    def update_tokens(self) -> float:
        """On one rank."""
        return self.row_tokens[0] * max(1, self.rows / self.algorithm.passes[1] / self.replicas) / self.layout.context

    @property
    def micro_batches(self) -> int:
        """On each replica, in one update."""
        episodes = math.ceil(self.rows * max(1, self.completions_per_row) / self.algorithm.passes[1] / self.replicas)
        least = pipeline_depth(self.update_tokens, self.max_tokens, self.layout.pipeline)
        return min(episodes, max(least, math.ceil(self.update_tokens / self.max_tokens)))

    @property
    def itemsize(self) -> int:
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
        return 4 * (_elements(weights(a, spec.language)) + steered_output + _elements(heads))

    @property
    def checkpoint_bytes(self) -> int:
        return sum(
            (12 * parameter.trained + 4 * is_head_state(name)) * sum(map(math.prod, parameter.weight.shapes().values()))
            for spec in self.algorithm.model_specs().values()
            for name, parameter in parameters(spec, self.table(spec), Layout(), 0).items()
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
            others.append(classifier.model_spec(self.layout))
            parts["other models"] += 0 if others[-1] else classifier.parameters() * self.itemsize
        parts["other models"] += sum(self._state(spec, stage).total() for spec in others if spec)
        return parts

    def _state(self, spec: ModelSpec, stage: int) -> Counter[str]:
        size, parts = self.itemsize, Counter[str]()
        kept = spec.reference and not (self.choice.offload_reference and self.machine.kind != "cpu")
        for name, parameter in parameters(spec, self.table(spec), self.layout, stage).items():
            experts = self.layout.expert if parameter.weight.by_expert else 1
            count = math.prod(parameter.weight.of_experts(0, experts).local_shape(self.layout.tensor))
            own = {"weights": count * (4 if parameter.fp32 else size)}
            if parameter.trained:  # in fp32 the weight is its own master copy
                own |= {
                    "gradients": 4 * count,
                    "optimizer": (8 if size == 4 else 12) * count // (self.copies // experts),
                }
                parts["reference"] += kept * size * count // (self.copies // experts)
            parts.update({"heads": sum(own.values())} if name.startswith("heads.") else own)
        return parts

    @property
    def episodes_per_row(self) -> int:
        """They share its prompt."""
        return max(self.completions_per_row, 2 if self.algorithm.answers in ("paired", "ranked") else 1)

    @property
    def longest_episode(self) -> int:
        return self.lengths.longest + self.algorithm.generation.max_new_tokens * bool(self.completions_per_row)

    @property
    def _micro_batch_tokens(self) -> float:
        """Of the largest, on one rank. An episode is never split, and nor is a pair."""
        paired = self.algorithm.answers in ("paired", "ranked")
        longest = self.longest_episode + paired * (self.lengths.longest - self.lengths.prompt)
        depth = pipeline_depth(self.update_tokens, self.max_tokens, self.layout.pipeline)
        return max(longest / self.layout.context, min(self.max_tokens, self.update_tokens / depth))

    def kv_width(self, spec: ModelSpec) -> int:
        """The elements of a token's keys and values in one layer, on one rank."""
        a, ranks = spec.architecture, self.layout.tensor
        return 2 * a.head_size * max(len(a.attended(rank, ranks)[1]) for rank in range(ranks))

    def _activations(self, spec: ModelSpec, stage: int) -> int:
        a, layout, (row, trained), tokens = spec.architecture, self.layout, self.row_tokens, self._micro_batch_tokens
        layers = [layer for layer in self.layers(spec, stage) if layer >= spec.model.frozen_layers(a.layers)]
        recomputed = layers[: self.choice.recomputed_layers]
        stream = tokens * a.hidden / (layout.tensor if layout.sequence else 1)
        copied = 0.0
        if self.episodes_per_row > 1 and (self.machine.kind != "cuda" or self.itemsize == 4):
            # Without FlashAttention, each episode has a copy of its shared prompt's keys and values.
            prompts = max(tokens * self.lengths.prompt / row, self.lengths.longest * bool(self.completions_per_row))
            copied = (tokens + self.episodes_per_row * prompts) * self.kv_width(spec)

        def kept(layer: int) -> float:
            inputs, outputs = a.mixer_widths(layer)
            mixer = (5 if a.is_recurrent(layer) else 2) * (inputs + outputs)
            sent = (2 * a.experts.per_token + 2) * a.hidden if a.experts and a.has_experts(layer) else 0
            divided = mixer + (2 + a.gated) * a.mlp_width(layer)
            return 2 * len(a.family.norms) * stream + tokens * (divided / layout.tensor + sent) + copied

        attended = tokens * a.heads * a.head_size / layout.tensor  # which a recomputed layer keeps too
        held = len(recomputed) * (stream + attended) + sum(map(kept, layers[len(recomputed) :]))
        ahead = layout.pipeline - stage  # micro-batches between their two passes
        if (chunks := layout.virtual_pipeline) > 1:
            ahead = math.ceil((2 * ahead - 1 + (chunks - 1) * layout.pipeline) / chunks)
        largest = max(map(kept, self.layers(spec, stage)))
        total = self.itemsize * (min(ahead, self.micro_batches) * held + (1 + bool(recomputed)) * largest)
        if a.experts and layers and not spec.model.lora.rank:
            # A grouped matmul's weight gradient, before it is added up.
            total += self.itemsize * 2 * a.experts.count * a.experts.width * a.hidden / (layout.tensor * layout.expert)
        if stage == layout.pipeline - 1:
            logits = 4 * vocabulary_shard_size(a.vocabulary, layout.tensor) * tokens * trained / row
            lm_heads = spec.language + sum(head.logprobs for head in spec.heads)
            total += lm_heads * min(logits, budgets.KEPT_BYTES[self.machine.kind])
            total += bool(lm_heads) * min(logits, budgets.CHUNK_BYTES) * (bool(spec.teacher) + (self.itemsize == 2))
        return int(total)

    @property
    def decoded_rows(self) -> int:
        """On one replica."""
        return math.ceil(max(self.rows * self.completions_per_row, self.decodes) / self.copies)

    def _decoding_bytes(self, spec: ModelSpec, prefill_tokens: int) -> int:
        rows = self.decoded_rows * (1 + sum(head.vocabulary for head in spec.heads))
        return budgets.decoding_bytes(spec.architecture, rows, prefill_tokens, self.itemsize, self.layout.tensor)

    def _cache(self, spec: ModelSpec, stage: int, free: int, lent: int) -> int:
        """What decoding allocates. The KV cache takes what is `free`, but needs only room for one row."""
        if not self.decoded_rows:
            return 0
        generation, longest = self.algorithm.generation, self.lengths.longest + self.algorithm.generation.max_new_tokens
        token, state = self.cache_bytes(spec, stage)
        working = self._decoding_bytes(spec, max(self.max_tokens, longest))
        room = min(free - working, budgets.HOST_CACHE_BYTES) if self.machine.kind == "cpu" else free - working
        wanted = self.decoded_rows * (self.lengths.prompt + generation.max_new_tokens)
        tokens = min(wanted, generation.max_cache_tokens or math.inf)
        size = min(tokens * token + self.decoded_rows * state, math.inf if generation.max_cache_tokens else room + lent)
        return working + max(0, int(max(size, longest * token + 2 * state)) - lent)

    def cache_bytes(self, spec: ModelSpec, stage: int) -> tuple[int, int]:
        """Of the KV cache on one rank: for each token, and for each row's recurrent states."""
        a, layers = spec.architecture, self.layers(spec, stage)
        recurrent = sum(map(a.is_recurrent, layers))
        state = a.delta_net.state_bytes(self.itemsize) * recurrent // self.layout.tensor if a.delta_net else 0
        return (len(layers) - recurrent) * self.kv_width(spec) * self.itemsize, state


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
