"""Gemma 3: norms before and after each block, a scaled embedding, and local layers with a RoPE of their own."""

from dataclasses import replace
from typing import Any

from nemo_rl.models.architecture import Architecture
from nemo_rl.models.families.llama import (
    LLAMA,
    LLAMA_FIELDS,
    QK_NORMS,
    SLIDING_FIELDS,
    attention_biases,
    like_llama,
    windows,
)


def _describe(config: Any) -> Architecture:
    return like_llama(
        config,
        TEXT,
        **attention_biases(config),
        windows=windows(config),
        qk_norm="each head",
        norm_offset=True,
        embedding_scale=config.hidden_size**0.5,
        query_scale=(config.head_dim / config.query_pre_attn_scalar) ** 0.5,
    )


TEXT = replace(
    LLAMA,
    describe=_describe,
    class_prefix="Gemma3",
    fields=LLAMA_FIELDS
    | SLIDING_FIELDS
    | {"attention_bias", "hidden_activation", "query_pre_attn_scalar", "rope_local_base_freq"}
    | {"sliding_window_pattern", "_sliding_window_pattern", "cache_implementation"},
    fixed={"final_logit_softcapping": None, "attn_logit_softcapping": None, "use_bidirectional_attention": False},
    norms={
        "attention_norm": "input_layernorm",
        "attention_post_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    },
    tensors=QK_NORMS,
)
WHOLE = replace(
    TEXT,
    multimodal=True,
    language="ForConditionalGeneration",
    trunk="language_model.model.",
    other_trunks=("model.language_model.",),
    output="language_model.lm_head",
    carried=r"(model\.)?(vision_tower|multi_modal_projector)\.",
)
