"""Llama, the models that use its `model_type`, such as SmolLM2, and Mistral."""

from dataclasses import replace
from typing import Any

from nemo_rl.models import rotary
from nemo_rl.models.architecture import Architecture, Family, activation

FIELDS = rotary.FIELDS | {"hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"}
FIELDS |= {"hidden_act", "attention_dropout"}


def like_llama(config: Any, family: Family, partial_rotary: bool = False, **differences: Any) -> Architecture:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = rotary.Rotary.of(config, head_size, partial_rotary)
    shape = {
        "vocabulary": config.vocab_size,
        "context": rope.positions,
        "hidden": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "kv_heads": getattr(config, "num_key_value_heads", config.num_attention_heads),
        "head_size": head_size,
        "ffn": config.intermediate_size,
        "activation": activation(config.hidden_act),
        "gated": True,
        "rms_norm": hasattr(config, "rms_norm_eps"),
        "norm_eps": config.rms_norm_eps if hasattr(config, "rms_norm_eps") else config.layer_norm_eps,
        "tied": config.tie_word_embeddings,
    }
    return Architecture(family, rotary=rope, **shape | differences)


def _llama(config: Any) -> Architecture:
    bias = config.attention_bias
    return like_llama(config, LLAMA, qkv_bias=bias, projection_bias=bias, mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> Architecture:
    return like_llama(config, MISTRAL, windows=(config.sliding_window,) * config.num_hidden_layers)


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
