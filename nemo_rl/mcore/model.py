"""One pipeline stage of Megatron's `GPTModel`, built on our layer and read only where a token was chosen."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.imports import uncompiled
from nemo_rl.mcore import kernels
from nemo_rl.mcore.attention import Attend
from nemo_rl.mcore.divergence import Lesson, divergence
from nemo_rl.mcore.heads import Heads
from nemo_rl.mcore.layer import Context, Layer
from nemo_rl.mcore.pointwise import Norm
from nemo_rl.mcore.topology import Topology
from nemo_rl.mcore.vocabulary import Vocabulary
from nemo_rl.models.weight import Weight
from nemo_rl.parameters import LAYERS, parameters, spans
from nemo_rl.policy import Blueprint, FinalStates


@dataclass
class Pack:
    """A micro-batch on the device: T tokens, of which N states each predict a chosen token."""

    tokens: Tensor
    positions: Tensor
    attend: Attend
    states: Tensor
    chosen: Tensor
    reused: bool = False
    visited: bool = False
    frozen: Tensor | None = None  # the output of the frozen layers, on the stage where they end
    hidden_only: bool = False  # the final hidden states are wanted, and nothing made from them
    lesson: Lesson | None = None


@uncompiled()  # from 0.21 on, checking a config imports more layers
def _config(blueprint: Blueprint, topology: Topology, dtype: torch.dtype) -> TransformerConfig:
    a = blueprint.architecture
    layout = [["decoder"] * len(span) for span in spans(blueprint, topology.pipeline.size)]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    return TransformerConfig(
        num_layers=a.layers,
        hidden_size=a.hidden,
        num_attention_heads=topology.tensor.size,  # unused, but Megatron wants a multiple of the ranks
        kv_channels=a.head_size,
        ffn_hidden_size=a.ffn,
        normalization="RMSNorm" if a.rms_norm else "LayerNorm",
        layernorm_epsilon=a.norm_eps,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=topology.tensor.size,
        pipeline_model_parallel_size=topology.pipeline.size,
        pipeline_model_parallel_layout=layout if len(layout) > 1 else None,
        sequence_parallel=topology.sequence_parallel,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=topology.device.type == "cpu",
        gradient_accumulation_fusion=kernels.compiled_extension("fused_weight_gradient_mlp_cuda", topology.device),
        calculate_per_token_loss=True,  # so that Megatron scales nothing: a loss is already a share
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # unused, but the default refuses variable lengths
    )


class Stage(GPTModel):
    def __init__(self, blueprint: Blueprint, topology: Topology, dtype: torch.dtype) -> None:
        a, pipeline, device = blueprint.architecture, topology.pipeline, topology.device
        blueprint.check(topology.tensor.size, pipeline.size)
        flash = blueprint.model.use_flash(device, dtype, a.head_size)
        span = spans(blueprint, pipeline.size)[pipeline.rank]
        vocabulary = Vocabulary(a.vocabulary, topology.tensor)
        layers = [ModuleSpec(Layer, params={"architecture": a, "ranks": topology.tensor}) for _ in span]
        super().__init__(
            _config(blueprint, topology, dtype),
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=Norm),
            vocab_size=vocabulary.share * topology.tensor.size,
            max_sequence_length=a.context,
            pre_process=pipeline.first,
            post_process=pipeline.last,
            share_embeddings_and_output_weights=a.tied and blueprint.language,
            position_embedding_type="none" if a.rotary else "learned_absolute",
            scatter_embedding_sequence_parallel=False,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        if pipeline.last and not blueprint.language:
            self.output_layer.weight = None
        self.to(device=device, dtype=dtype)
        self.blueprint, self.architecture, self.topology, self.dtype = blueprint, a, topology, dtype
        self.vocabulary, self.span, self.flash = vocabulary, span, flash
        self.heads = Heads(blueprint.heads if pipeline.last else (), a.hidden, vocabulary, dtype, device)
        self.windows = [a.windows[layer] if a.windows else None for layer in span]
        self.kv_heads = len(a.attended(topology.tensor.rank, topology.tensor.size)[1])
        self._table = parameters(blueprint, pipeline.rank, pipeline.size)
        self._first_trained = blueprint.model.frozen_layers(a.layers)
        self._angles: Any = a.rotary and torch.tensor(a.rotary.angles, dtype=torch.float32, device=device)
        self._add_adapters(blueprint.model.lora.scale)
        for name, parameter, _ in self.weights():
            parameter.requires_grad_(self._table[name].trained)

    def weights(self) -> Iterator[tuple[str, Any, Weight]]:
        """This stage's parameters, each with its name in the whole model and its place in stored tensors."""
        for name, parameter in self.named_parameters():
            if name.startswith(LAYERS):
                number, _, rest = name.removeprefix(LAYERS).partition(".")
                whole = f"{LAYERS}{self.span[int(number)]}.{rest}"
            else:
                whole = name
            yield whole, parameter, self._table[whole].weight

    def _add_adapters(self, scale: float) -> None:
        for number, layer in zip(self.span, self.decoder.layers, strict=True):
            for role, module in layer.named_children():
                if (name := f"{LAYERS}{number}.{role}.lora_") + "A" in self._table:
                    module.adapt(self._table[name + "A"].weight, self._table[name + "B"].weight, scale)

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

    def _context(self, attend: Attend, positions: Tensor, decoding: bool) -> Context:
        if not (rotary := self.architecture.rotary):
            return Context(attend, None, decoding)
        angles = positions[:, None, None] * self._angles
        cos, sin = ((x if rotary.scale == 1 else x * rotary.scale).to(self.dtype) for x in (angles.cos(), angles.sin()))
        return Context(attend, (torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)), decoding)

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

    def forward(self, pack: Pack) -> Tensor | dict[str, Tensor]:
        """Hidden states [T, 1, hidden] for the next stage; on the last, one number of each kind a state."""
        received = None if self.pre_process else self.decoder.input_tensor
        # The schedule waits for a gradient from every stage, also where all before it is frozen.
        if received is not None and self._frozen_input and torch.is_grad_enabled():
            received.grad = torch.zeros_like(received)
            received = received.detach()
        context = self._context(pack.attend, pack.positions, decoding=False)
        frozen = max(0, self._first_trained - self.span.start)
        if pack.visited and frozen >= len(self.span) and not self.post_process:
            return pack.tokens.new_zeros((1, 1, self.architecture.hidden), dtype=self.dtype)
        x = pack.frozen
        if x is None:
            x = self._enter(pack) if received is None else received.squeeze(1)
            for layer in self.decoder.layers[:frozen]:
                x = layer(x, context)
            if pack.reused and self._first_trained and self._frozen_input:
                pack.visited = True
                pack.frozen = x.detach() if frozen < len(self.span) or self.post_process else None
        recompute = self.blueprint.model.recompute and torch.is_grad_enabled()
        layers = list(self.decoder.layers)[frozen:]
        pruned = bool(layers) and self.post_process and not self.topology.sequence_parallel
        for layer in layers:
            arguments = x, context, pack.states if pruned and layer is layers[-1] else None
            # Megatron's own recomputation loses the gradients of a layer whose input needs none.
            x = (
                checkpoint(layer, *arguments, use_reentrant=False, preserve_rng_state=False)
                if recompute
                else layer(*arguments)
            )
        return self._read(x, pack, pruned) if self.post_process else x.unsqueeze(1)

    @property
    def _frozen_input(self) -> bool:
        """Whether nothing before this stage's first trained layer is trained."""
        return self.span.start <= self._first_trained

    def _enter(self, pack: Pack) -> Tensor:
        x = self._embed(pack.tokens, pack.positions)
        if self.topology.sequence_parallel:
            return tensor_parallel.scatter_to_sequence_parallel_region(x, group=self.topology.tensor.group)
        return x

    def _read(self, x: Tensor, pack: Pack, pruned: bool) -> dict[str, Tensor]:
        """`pruned` is whether `x` holds only the pack's states."""
        x = self.decoder.final_layernorm(x)
        if self.topology.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(
                x, tensor_parallel_output_grad=False, group=self.topology.tensor.group
            )
        x = x if pruned else kernels.take(x, pack.states)
        if pack.hidden_only:
            return {"hidden": x}
        values = self.heads.read(x, pack.chosen, self.output_weight if self.blueprint.language else None)
        if pack.lesson:
            values["divergence"] = divergence(x, self.output_weight, pack.lesson, self.vocabulary)
        elif self.blueprint.language:
            _, values["logprobs"], entropy = self.vocabulary.reduce(
                x, self.output_weight, None, pack.chosen, self.blueprint.temperature, self.blueprint.entropy
            )
            if self.blueprint.entropy:
                values["entropy"] = entropy
        return values
