"""Llama, and the models that use its `model_type`, such as SmolLM2."""

from typing import Any

import torch

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Architecture, Family, activation


def _rotary(config: Any) -> tuple[float, ...]:
    rope = config.rope_parameters
    kind = rope["rope_type"]
    fields = {
        "default": set(),
        "linear": {"factor"},
        "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    }
    if kind not in fields:
        raise UserError(f"rope_type {kind!r} is not supported; these are: {', '.join(fields)}")
    if unknown := set(rope) - fields[kind] - {"rope_type", "type", "rope_theta"}:
        raise UserError(f"the rotary field {min(unknown)!r} is not understood")
    if kind == "default":
        pairs = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu")
        return tuple((1.0 / rope["rope_theta"] ** (pairs / config.head_dim)).tolist())
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return tuple(ROPE_INIT_FUNCTIONS[kind](config)[0].tolist())


def _describe(config: Any) -> Architecture:
    return Architecture(
        family=LLAMA,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        hidden=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        ffn=config.intermediate_size,
        activation=activation(config.hidden_act),
        gated=True,
        rms_norm=True,
        norm_eps=config.rms_norm_eps,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied=config.tie_word_embeddings,
        rotary=_rotary(config),
    )


LLAMA = Family(
    describe=_describe,
    fields=frozenset(
        {"max_position_embeddings", "hidden_size", "num_hidden_layers", "num_attention_heads", "head_dim"}
        | {"num_key_value_heads", "intermediate_size", "hidden_act", "rms_norm_eps", "attention_bias"}
        | {"mlp_bias", "rope_parameters", "rope_scaling", "rope_theta"}
        | {"attention_dropout", "pretraining_tp", "is_llama_config"}
    ),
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
