"""GPT-NeoX, and so Pythia."""

from typing import Any

from nemo_rl.models.architecture import Architecture, Family
from nemo_rl.models.families.llama import FIELDS, like_llama


def _describe(config: Any) -> Architecture:
    biases = {"qkv_bias": config.attention_bias, "projection_bias": config.attention_bias, "mlp_bias": True}
    return like_llama(config, NEOX, True, gated=False, parallel_residual=config.use_parallel_residual, **biases)


NEOX = Family(
    describe=_describe,
    class_prefix="GPTNeoX",
    fields=FIELDS
    | {"layer_norm_eps", "attention_bias", "use_parallel_residual", "rotary_pct", "rotary_emb_base"}
    | {"partial_rotary_factor", "hidden_dropout", "classifier_dropout", "is_decoder"}
    | {"attention_probs_dropout_prob", "hidden_dropout_prob"},
    fixed={},
    trunk="gpt_neox.",
    output="embed_out",
    modules={"tokens": "embed_in", "norm": "final_layer_norm"},
    layer="layers",
    norms={"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
    linears={
        "qkv": ("attention.query_key_value",),
        "projection": ("attention.dense",),
        "up": ("mlp.dense_h_to_4h",),
        "down": ("mlp.dense_4h_to_h",),
    },
    buffers=(".attention.bias", ".attention.masked_bias", ".rotary_emb.inv_freq"),
)
