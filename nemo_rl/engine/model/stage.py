"""One pipeline stage of Megatron's `GPTModel`, built on our layer. It makes logits only for trained tokens."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.attention import Attend, effective_window
from nemo_rl.engine.kernels.interface import ATTENTION_OPERATORS
from nemo_rl.engine.model.config import megatron_config
from nemo_rl.engine.model.divergence import TeacherOutputs, divergence
from nemo_rl.engine.model.forward_context import ForwardContext, Mixing, Routing
from nemo_rl.engine.model.heads import Heads
from nemo_rl.engine.model.layer import layer_spec
from nemo_rl.engine.model.lm_head import Vocabulary
from nemo_rl.engine.model.lora import WithLoRA
from nemo_rl.engine.model.norm import Norm
from nemo_rl.engine.model.packed import PackedSequence
from nemo_rl.engine.model.recurrence import PackedRecurrence
from nemo_rl.engine.parallel import context
from nemo_rl.engine.parallel.context import LabelShard
from nemo_rl.engine.parallel.topology import Topology
from nemo_rl.models.parameters import parameters, stage_layers, whole_table
from nemo_rl.models.rotary import Rotary
from nemo_rl.models.spec import ModelSpec
from nemo_rl.models.table import LAYERS
from nemo_rl.models.weight import Weight
from nemo_rl.types.sampler import FinalStates


@dataclass
class MicroBatch:
    """This context rank's part of a packed sequence, on the device: T tokens, of which N each predict a label."""

    tokens: Tensor
    positions: Tensor
    mixing: Mixing
    logit_indices: Tensor  # [N]
    labels: Tensor  # [N]
    label_shard: LabelShard
    routing: Routing
    recomputed_layers: int = 0  # of the trained ones, whose activations are not kept for the backward pass
    # If it will be run again: by chunk, the output of the frozen layers, or None where a later chunk has more of them.
    frozen_outputs: dict[int, Tensor | None] | None = None
    hidden_only: bool = False  # the final hidden states are wanted, and nothing made from them
    teacher_outputs: TeacherOutputs | None = None
    after_backward: Callable[[int], None] | None = None  # told the number of each layer whose backward pass is done


class Stage(GPTModel):
    """It holds all of this rank's chunks of layers. A pass runs one chunk."""

    def __init__(self, spec: ModelSpec, topology: Topology, dtype: torch.dtype) -> None:
        a, pipeline, device = spec.architecture, topology.pipeline, topology.device
        spec.check(topology.layout)
        flash = spec.model.use_flash(device, dtype, a.head_size)
        chunks = stage_layers(spec, topology.layout, pipeline.rank)
        span = [layer for chunk in chunks for layer in chunk]
        layers = [layer_spec(a, layer, sum(map(a.has_experts, span[:n])), topology) for n, layer in enumerate(span)]
        vocabulary = Vocabulary(a.vocabulary, topology.tensor)
        super().__init__(
            megatron_config(spec, topology, dtype),
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=Norm),
            vocab_size=vocabulary.shard_size * topology.tensor.size,
            max_sequence_length=a.context,
            pre_process=pipeline.first,
            post_process=pipeline.last,
            share_embeddings_and_output_weights=a.tied and spec.language,
            position_embedding_type="none" if a.rotary else "learned_absolute",  # our attention applies RoPE
            scatter_embedding_sequence_parallel=False,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        # Only Megatron's schedule is told of the chunks.
        self.config.virtual_pipeline_model_parallel_size = len(chunks) if len(chunks) > 1 else None
        if pipeline.last and not spec.language:
            self.output_layer.weight = None
        self.to(device=device, dtype=dtype)
        self.spec, self.architecture, self.topology, self.dtype = spec, a, topology, dtype
        self.vocabulary, self.span, self.flash, self.kernels = vocabulary, span, flash, kernels.on(device)
        self.heads = Heads(spec.heads if pipeline.last else (), a.hidden, vocabulary, dtype, device)
        self.chunks, self.windows = chunks, [a.window(layer) for layer in span]
        self.expert_layers = [layer for layer in span if a.has_experts(layer)]
        self.kv_heads = len(a.attended(topology.tensor.rank, topology.tensor.size)[1])
        self._table = parameters(spec, whole_table(spec), topology.layout, pipeline.rank)
        self.first_trained = spec.model.frozen_layers(a.layers)
        self._rotaries = list({a.rotary_of(layer) for layer in span})
        self._rotary_numbers = [self._rotaries.index(a.rotary_of(layer)) for layer in span]
        self._frequencies = [x and torch.tensor(x.angles, dtype=torch.float32, device=device) for x in self._rotaries]
        for name, module in self.named_modules():
            if f"{self._table_name(name)}.lora_A" in self._table:
                own = (self._table[f"{self._table_name(name)}.{x}"].weight for x in ("weight", "lora_A", "lora_B"))
                module.add_lora(*own, spec.model.lora.scale)
        for name, parameter, weight in self.weights():
            parameter.requires_grad_(self._table[name].trained)
            parameter.data = parameter.data.float() if weight.constant else parameter.data
            parameter.allreduce = not (weight.by_expert and topology.expert.size > 1)  # over all the data ranks
            # Megatron marks a parameter as sharded only when it initialises the parameter itself.
            parameter.tensor_model_parallel = weight.split is not None
            parameter.partition_dim, parameter.partition_stride = -1 if weight.split is None else weight.split, 1

    def weights(self) -> Iterator[tuple[str, Any, Weight]]:
        """This stage's parameters, each with its name in the whole model and its place in stored tensors."""
        experts = self.topology.expert
        for own_name, parameter in self.named_parameters():
            name = self._table_name(own_name)
            yield name, parameter, self._table[name].weight.of_experts(experts.rank, experts.size)

    def _table_name(self, name: str) -> str:
        """A family's table counts the layers of the whole model, and does not name the block that a weight is in."""
        if not (found := re.fullmatch(rf"{LAYERS}(\d+)\.(?:mixer\.|mlp\.)?(.+)", name)):
            return name
        return f"{LAYERS}{self.span[int(found[1])]}.{found[2]}"

    def attention_over(self, packed: PackedSequence) -> Attend:
        longest = max(segment.num_keys for segment in packed.segments)
        windows = [effective_window(window, longest) for window in self.windows]
        by_window = {
            window: self.kernels.attention(packed.segments, window, self.flash, self.architecture.sinks)
            for window in set(windows)
        }
        return lambda layer, *inputs: by_window[windows[layer]](*inputs)

    def mixing_over(self, packed: PackedSequence) -> Mixing:
        """For training and scoring, where the context ranks each have some of its tokens."""
        attend, shape, ranks = self.attention_over(packed), self.architecture.delta_net, self.topology.context
        attend = attend if ranks.size == 1 else context.attention(attend, ranks)
        if not shape:
            return Mixing(attend)
        recurrence = PackedRecurrence(packed.segments, shape, self.kernels)

        def recur(_: int, *inputs: Any) -> Tensor:
            return recurrence(*inputs)[0]

        return Mixing(attend, recur if ranks.size == 1 else context.recurrence(recur, ranks, shape.value_size))

    def begins(self, chunk: int) -> bool:
        return self.chunks[chunk].start == 0

    def ends(self, chunk: int) -> bool:
        return self.chunks[chunk].stop == self.architecture.layers

    def _layers(self, numbers: Iterable[int]) -> list[Any]:
        return [self.decoder.layers[self.span.index(number)] for number in numbers]

    @property
    def output_weight(self) -> Tensor:
        return self.shared_embedding_or_output_weight() if self.architecture.tied else self.output_layer.weight

    def final_states(self, x: Tensor) -> FinalStates:
        """`x` has been through the final norm."""

        def logits(hidden: Tensor) -> Tensor:
            return self.vocabulary.logits(hidden.to(self.dtype), self.output_weight)

        return FinalStates(x, logits, partial(self.heads.over_tokens, x))

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.vocabulary.embed(tokens, self.embedding.word_embeddings.weight)
        if (scale := self.architecture.embedding_scale) != 1:  # transformers rounds the scale first
            x = x * x.new_full((), scale)
        return x if self.architecture.rotary else x + self.embedding.position_embeddings(positions)

    def _context(self, mixing: Mixing, positions: Tensor, routing: Routing, decoding: bool) -> ForwardContext:
        def table(rotary: Rotary, frequencies: Any) -> tuple[Tensor, Tensor]:
            angles = positions[:, None, None] * frequencies
            cos, sin = (
                (x if rotary.scale == 1 else x * rotary.scale).to(self.dtype) for x in (angles.cos(), angles.sin())
            )
            return torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)

        tables = [
            table(rotary, x) if rotary else None for rotary, x in zip(self._rotaries, self._frequencies, strict=True)
        ]
        return ForwardContext(mixing, [tables[number] for number in self._rotary_numbers], routing, decoding)

    def prepare_decoding(self) -> None:
        """Call it after the weights have changed."""
        for module in self.modules():
            if isinstance(module, WithLoRA) and module.lora_scale is not None:
                module.prepare_decoding()

    def decode(
        self,
        chunk: int,
        x: Tensor | None,
        tokens: Tensor,
        positions: Tensor,
        mixing: Mixing,
        routing: Routing,
        wanted: Tensor | None,
    ) -> Tensor:
        """A chunk's layers on `x` from the chunk before, or on the tokens' embeddings. Gives the `wanted` rows."""
        x = self._embed(tokens, positions) if x is None else x
        about = self._context(mixing, positions, routing, decoding=True)
        *layers, last = self._layers(self.chunks[chunk])
        for layer in layers:
            x = layer(x, about)
        if self.architecture.experts and wanted is not None:  # every token needs a route
            return last(x, about)[wanted]
        return last(x, about, wanted)

    def forward(self, micro_batch: MicroBatch, chunk: int = 0) -> Tensor | dict[str, Tensor]:
        """Hidden states [T, 1, hidden] for the next chunk; after the last, the outputs for all of the labels."""
        span, ends, kept = self.chunks[chunk], self.ends(chunk), micro_batch.frozen_outputs
        frozen_input = span.start <= self.first_trained  # whether nothing before its first trained layer is trained
        received = None if self.begins(chunk) else self.decoder.input_tensor
        # The schedule waits for a gradient from every stage, also where all before it is frozen.
        if received is not None and frozen_input and torch.is_grad_enabled():
            received.grad = torch.zeros_like(received)
            received = received.detach()
        about = self._context(micro_batch.mixing, micro_batch.positions, micro_batch.routing, decoding=False)
        frozen = max(0, self.first_trained - span.start)
        if kept and chunk in kept:
            if (x := kept[chunk]) is None:
                return micro_batch.tokens.new_zeros((1, 1, self.architecture.hidden), dtype=self.dtype)
        else:
            x = self._embed_for_training(micro_batch) if received is None else self._unpadded(received, micro_batch)
            for layer in self._layers(span[:frozen]):
                x = layer(x, about)
            if kept is not None and self.first_trained and frozen_input:
                kept[chunk] = x.detach() if frozen < len(span) or ends else None
        trained = [number for number in self.span if number >= self.first_trained]
        recomputed = trained[: micro_batch.recomputed_layers * torch.is_grad_enabled()]
        pruned = frozen < len(span) and ends and not (self.topology.sequence_parallel or self.architecture.experts)
        for number, layer in zip(span[frozen:], self._layers(span[frozen:]), strict=True):
            if (notify := micro_batch.after_backward) and x.requires_grad:
                x.register_hook(lambda _, number=number, notify=notify: notify(number))
            arguments = x, about, micro_batch.logit_indices if pruned and number == span[-1] else None
            x = _recomputed(layer, *arguments) if number in recomputed else layer(*arguments)
        return self._outputs(x, micro_batch, pruned) if ends else x.unsqueeze(1)

    def _unpadded(self, received: Tensor, micro_batch: MicroBatch) -> Tensor:
        """An interleaved pipeline sends all micro-batches at one length."""
        length = len(micro_batch.tokens) // (self.topology.tensor.size if self.topology.sequence_parallel else 1)
        return (received if len(received) == length else received[:length]).squeeze(1)

    def _embed_for_training(self, micro_batch: MicroBatch) -> Tensor:
        x = self._embed(micro_batch.tokens, micro_batch.positions)
        if self.topology.sequence_parallel:
            return tensor_parallel.scatter_to_sequence_parallel_region(x, group=self.topology.tensor.group)
        return x

    def _outputs(self, x: Tensor, micro_batch: MicroBatch, pruned: bool) -> dict[str, Tensor]:
        """`pruned` is whether `x` holds only the states at the logit indices."""
        x = self.decoder.final_layernorm(x)
        if self.topology.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(
                x, tensor_parallel_output_grad=False, group=self.topology.tensor.group
            )
        x = x if pruned else self.kernels.take_rows(x, micro_batch.logit_indices)
        if micro_batch.hidden_only:
            return {"hidden": x}
        values = self.heads.read(x, micro_batch.labels, self.output_weight if self.spec.language else None)
        if micro_batch.teacher_outputs:
            values["divergence"] = divergence(x, self.output_weight, micro_batch.teacher_outputs, self.vocabulary)
        elif self.spec.language:
            _, values["logprobs"], entropy = self.vocabulary.logprobs(
                x, self.output_weight, None, micro_batch.labels, self.spec.temperature, self.spec.entropy
            )
            if self.spec.entropy:
                values["entropy"] = entropy
        return {name: micro_batch.label_shard.gather(own) for name, own in values.items()}


def _recomputed(layer: Any, *arguments: Any) -> Tensor:
    """Megatron's own recomputation loses the gradients of a layer whose input needs none."""
    keep = partial(create_selective_checkpoint_contexts, ATTENTION_OPERATORS)
    return checkpoint(layer, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=keep)
