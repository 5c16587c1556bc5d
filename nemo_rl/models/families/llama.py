"""Llama, with the models that use its `model_type`, such as SmolLM2; and Mistral, Mixtral and SmolLM3."""

from dataclasses import replace
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models import rotary
from nemo_rl.models.architecture import Architecture, Experts, Family, activation

FIELDS = rotary.FIELDS | {"hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"}
FIELDS |= {"hidden_act", "attention_dropout"}


def like_llama(config: Any, family: Family, partial_rotary: bool = False, **differences: Any) -> Architecture:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = [kind for kind in getattr(config, "layer_types", None) or () if kind in config.rope_parameters]
    if kinds:
        _check_shared_rope(config.rope_parameters)
    by_kind = {kind: rotary.Rotary.of(config, head_size, partial_rotary, kind) for kind in set(kinds)}
    ropes = [by_kind[kind] for kind in kinds] or [rotary.Rotary.of(config, head_size, partial_rotary)]
    shape = {
        "vocabulary": config.vocab_size,
        "context": max(rope.positions for rope in ropes),
        "rotaries": tuple(ropes) if kinds else (),
        "hidden": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "kv_heads": getattr(config, "num_key_value_heads", config.num_attention_heads),
        "head_size": head_size,
        "ffn": getattr(config, "intermediate_size", 0),
        "activation": activation(getattr(config, "hidden_activation", None) or config.hidden_act),
        "gated": True,
        "rms_norm": hasattr(config, "rms_norm_eps"),
        "norm_eps": config.rms_norm_eps if hasattr(config, "rms_norm_eps") else config.layer_norm_eps,
        "tied": config.tie_word_embeddings,
    }
    return Architecture(family, rotary=ropes[0], **shape | differences)


def _check_shared_rope(rope: dict[str, Any]) -> None:
    """Early releases of transformers 5 saved OLMo 3 with one RoPE for all layers. Later ones ignore it."""
    shared = {name: value for name, value in rope.items() if not isinstance(value, dict | None)}
    if any(rope.get("full_attention", shared).get(name) != value for name, value in shared.items()):
        raise UserError(
            "its rope_parameters do not say which layers they are for, so transformers would ignore them. "
            'In its config.json, move them into "rope_parameters": {"full_attention": {...}}.'
        )


def windows(config: Any) -> tuple[int | None, ...]:
    """Of each layer, from `layer_types`."""
    sizes = {"full_attention": None, "sliding_attention": config.sliding_window}
    if unknown := set(config.layer_types) - sizes.keys():
        raise UserError(f"the layer type {min(unknown)!r} is not supported")
    return tuple(sizes[kind] for kind in config.layer_types)


def attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "projection_bias": config.attention_bias}


def experts_in(module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> dict[str, Any]:
    each = f"{module}.experts.{{}}"
    return {"experts.up": (f"{each}.{gate}", f"{each}.{up}"), "experts.down": (f"{each}.{down}",)}


def shared_in(module: str) -> dict[str, Any]:
    return {"shared.up": (f"{module}.gate_proj", f"{module}.up_proj"), "shared.down": (f"{module}.down_proj",)}


def _llama(config: Any) -> Architecture:
    return like_llama(config, LLAMA, **attention_biases(config), mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> Architecture:
    return like_llama(config, MISTRAL, windows=(config.sliding_window,) * config.num_hidden_layers)


def _mixtral(config: Any) -> Architecture:
    layers = config.num_hidden_layers
    experts = Experts(
        frozenset(range(layers)), config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    )
    return like_llama(config, MIXTRAL, windows=(config.sliding_window,) * layers, experts=experts)


def _smollm3(config: Any) -> Architecture:
    shape = like_llama(config, SMOLLM3, **attention_biases(config), mlp_bias=config.mlp_bias, windows=windows(config))
    return replace(shape, rotaries=tuple(shape.rotary if uses else None for uses in config.no_rope_layers))


# Like dropout, the router's jitter is left out.
EXPERT_FIELDS = {"num_experts_per_tok", "num_local_experts", "num_experts", "output_router_logits"}
EXPERT_FIELDS |= {"router_aux_loss_coef", "router_jitter_noise"}
SLIDING_FIELDS = {"use_sliding_window", "sliding_window", "max_window_layers", "layer_types"}
QK_NORMS = {"query_norm": "self_attn.q_norm.weight", "key_norm": "self_attn.k_norm.weight"}
LLAMA_FIELDS = FIELDS | {"num_key_value_heads", "head_dim", "rms_norm_eps", "partial_rotary_factor"}
LLAMA = Family(
    describe=_llama,
    class_prefix="Llama",
    fields=LLAMA_FIELDS | {"attention_bias", "mlp_bias", "pretraining_tp", "is_llama_config"},
    fixed={"rope_interleaved": False, "sliding_window": None},
    trunk="model.",
    modules={"tokens": "embed_tokens", "norm": "norm"},
    layer="layers",
    norms={"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
    linears={
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "projection": ("self_attn.o_proj",),
        "up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
    },
    buffers=(".rotary_emb.inv_freq",),
)
MISTRAL = replace(
    LLAMA,
    describe=_mistral,
    class_prefix="Mistral",
    fields=LLAMA_FIELDS | {"sliding_window"},
    fixed={"attention_bias": False, "mlp_bias": False},
)
MIXTRAL = replace(
    MISTRAL,
    describe=_mixtral,
    class_prefix="Mixtral",
    fields=MISTRAL.fields | EXPERT_FIELDS,
    linears={**LLAMA.linears, **experts_in("block_sparse_moe", "w1", "w3", "w2")},
    tensors={"router": "block_sparse_moe.gate"},
)
SMOLLM3 = replace(
    LLAMA,
    describe=_smollm3,
    class_prefix="SmolLM3",
    fields=LLAMA.fields | SLIDING_FIELDS | {"no_rope_layers", "no_rope_layer_interval"},
    fixed={},
)
