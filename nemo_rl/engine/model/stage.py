"""One pipeline stage of Megatron's `GPTModel`, built on our layer. It makes logits only for trained tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.attention import Attend, effective_window
from nemo_rl.engine.model.attention import ForwardContext
from nemo_rl.engine.model.config import megatron_config
from nemo_rl.engine.model.divergence import TeacherOutputs, divergence
from nemo_rl.engine.model.heads import Heads
from nemo_rl.engine.model.layer import layer_spec
from nemo_rl.engine.model.lm_head import Vocabulary
from nemo_rl.engine.model.lora import WithLoRA
from nemo_rl.engine.model.norm import Norm
from nemo_rl.engine.model.packed import PackedSequence
from nemo_rl.engine.parallel.topology import Topology
from nemo_rl.models.parameters import LAYERS, parameters, stage_layers
from nemo_rl.models.spec import ModelSpec
from nemo_rl.models.weight import Weight
from nemo_rl.types.sampler import FinalStates


@dataclass
class MicroBatch:
    """A packed sequence on the device: T tokens, of which N each predict a label."""

    tokens: Tensor
    positions: Tensor
    attend: Attend
    logit_indices: Tensor  # [N]
    labels: Tensor  # [N]
    recomputed_layers: int = 0  # of the trained ones, whose activations are not kept for the backward pass
    reused: bool = False  # whether it will be run again, and so should keep `frozen_output`
    visited: bool = False  # whether it has been through the frozen layers
    frozen_output: Tensor | None = None  # of the frozen layers, on the stage where they end
    hidden_only: bool = False  # the final hidden states are wanted, and nothing made from them
    teacher_outputs: TeacherOutputs | None = None


class Stage(GPTModel):
    def __init__(self, spec: ModelSpec, topology: Topology, dtype: torch.dtype) -> None:
        a, pipeline, device = spec.architecture, topology.pipeline, topology.device
        spec.check(topology.tensor.size, pipeline.size)
        flash = spec.model.use_flash(device, dtype, a.head_size)
        span = stage_layers(spec, pipeline.size)[pipeline.rank]
        vocabulary = Vocabulary(a.vocabulary, topology.tensor)
        super().__init__(
            megatron_config(spec, topology, dtype),
            TransformerBlockSubmodules(layer_specs=[layer_spec(a, topology.tensor) for _ in span], layer_norm=Norm),
            vocab_size=vocabulary.shard_size * topology.tensor.size,
            max_sequence_length=a.context,
            pre_process=pipeline.first,
            post_process=pipeline.last,
            share_embeddings_and_output_weights=a.tied and spec.language,
            position_embedding_type="none" if a.rotary else "learned_absolute",  # our attention applies RoPE
            scatter_embedding_sequence_parallel=False,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        if pipeline.last and not spec.language:
            self.output_layer.weight = None
        self.to(device=device, dtype=dtype)
        self.spec, self.architecture, self.topology, self.dtype = spec, a, topology, dtype
        self.vocabulary, self.span, self.flash, self.kernels = vocabulary, span, flash, kernels.on(device)
        self.heads = Heads(spec.heads if pipeline.last else (), a.hidden, vocabulary, dtype, device)
        self.windows = [a.windows[layer] if a.windows else None for layer in span]
        self.kv_heads = len(a.attended(topology.tensor.rank, topology.tensor.size)[1])
        self._table = parameters(spec, pipeline.rank, pipeline.size)
        self._first_trained = spec.model.frozen_layers(a.layers)
        self._frequencies: Any = a.rotary and torch.tensor(a.rotary.angles, dtype=torch.float32, device=device)
        for name, module in self.named_modules():
            if (adapter := f"{self._table_name(name)}.lora_") + "A" in self._table:
                module.add_lora(*(self._table[adapter + side].weight for side in "AB"), spec.model.lora.scale)
        for name, parameter, weight in self.weights():
            parameter.requires_grad_(self._table[name].trained)
            # Megatron marks a parameter as sharded only when it initialises the parameter itself.
            parameter.tensor_model_parallel = weight.split is not None
            parameter.partition_dim, parameter.partition_stride = -1 if weight.split is None else weight.split, 1

    def weights(self) -> Iterator[tuple[str, Any, Weight]]:
        """This stage's parameters, each with its name in the whole model and its place in stored tensors."""
        for name, parameter in self.named_parameters():
            yield self._table_name(name), parameter, self._table[self._table_name(name)].weight

    def _table_name(self, name: str) -> str:
        """A family's table counts the layers of the whole model, and does not name the block that a weight is in."""
        if not (found := re.fullmatch(rf"{LAYERS}(\d+)\.(?:mixer\.|mlp\.)?(.+)", name)):
            return name
        return f"{LAYERS}{self.span[int(found[1])]}.{found[2]}"

    def attention_over(self, packed: PackedSequence) -> Attend:
        longest = max(segment.num_keys for segment in packed.segments)
        windows = [effective_window(window, longest) for window in self.windows]
        by_window = {window: self.kernels.attention(packed.segments, window, self.flash) for window in set(windows)}
        return lambda layer, *qkv: by_window[windows[layer]](*qkv)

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
        return x if self.architecture.rotary else x + self.embedding.position_embeddings(positions)

    def _context(self, attend: Attend, positions: Tensor, decoding: bool) -> ForwardContext:
        if not (rotary := self.architecture.rotary):
            return ForwardContext(attend, None, decoding)
        angles = positions[:, None, None] * self._frequencies
        cos, sin = ((x if rotary.scale == 1 else x * rotary.scale).to(self.dtype) for x in (angles.cos(), angles.sin()))
        return ForwardContext(attend, (torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)), decoding)

    def prepare_decoding(self) -> None:
        """Call it after the weights have changed."""
        for module in self.modules():
            if isinstance(module, WithLoRA) and module.lora_scale is not None:
                module.prepare_decoding()

    def decode(
        self, x: Tensor | None, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None
    ) -> Tensor:
        """This stage's layers on `x` from the stage before, or on the tokens' embeddings. Gives the `wanted` rows."""
        x = self._embed(tokens, positions) if x is None else x
        context = self._context(attend, positions, decoding=True)
        *layers, last = self.decoder.layers
        for layer in layers:
            x = layer(x, context)
        return last(x, context, wanted)

    def forward(self, micro_batch: MicroBatch) -> Tensor | dict[str, Tensor]:
        """Hidden states [T, 1, hidden] for the next stage; on the last, the outputs, each [N]."""
        received = None if self.pre_process else self.decoder.input_tensor
        # The schedule waits for a gradient from every stage, also where all before it is frozen.
        if received is not None and self._frozen_input and torch.is_grad_enabled():
            received.grad = torch.zeros_like(received)
            received = received.detach()
        context = self._context(micro_batch.attend, micro_batch.positions, decoding=False)
        frozen = max(0, self._first_trained - self.span.start)
        if micro_batch.visited and frozen >= len(self.span) and not self.post_process:
            return micro_batch.tokens.new_zeros((1, 1, self.architecture.hidden), dtype=self.dtype)
        x = micro_batch.frozen_output
        if x is None:
            x = self._embed_for_training(micro_batch) if received is None else received.squeeze(1)
            for layer in self.decoder.layers[:frozen]:
                x = layer(x, context)
            if micro_batch.reused and self._first_trained and self._frozen_input:
                micro_batch.visited = True
                micro_batch.frozen_output = x.detach() if frozen < len(self.span) or self.post_process else None
        recomputed = micro_batch.recomputed_layers * torch.is_grad_enabled()
        layers = list(self.decoder.layers)[frozen:]
        pruned = bool(layers) and self.post_process and not self.topology.sequence_parallel
        for number, layer in enumerate(layers):
            arguments = x, context, micro_batch.logit_indices if pruned and layer is layers[-1] else None
            # Megatron's own recomputation loses the gradients of a layer whose input needs none.
            x = (
                checkpoint(layer, *arguments, use_reentrant=False, preserve_rng_state=False)
                if number < recomputed
                else layer(*arguments)
            )
        return self._outputs(x, micro_batch, pruned) if self.post_process else x.unsqueeze(1)

    @property
    def _frozen_input(self) -> bool:
        """Whether nothing before this stage's first trained layer is trained."""
        return self.span.start <= self._first_trained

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
        return values
