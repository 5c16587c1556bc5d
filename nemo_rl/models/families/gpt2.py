"""GPT-2."""

from typing import Any

from nemo_rl.models.architecture import Architecture, Family, activation


def _describe(config: Any) -> Architecture:
    return Architecture(
        family=GPT2,
        vocabulary=config.vocab_size,
        context=config.n_positions,
        hidden=config.n_embd,
        layers=config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=config.n_embd // config.n_head,
        ffn=config.n_inner or 4 * config.n_embd,
        activation=activation(config.activation_function),
        gated=False,
        rms_norm=False,
        norm_eps=config.layer_norm_epsilon,
        qkv_bias=True,
        projection_bias=True,
        mlp_bias=True,
        tied=config.tie_word_embeddings,
        rotary=None,
    )


GPT2 = Family(
    describe=_describe,
    class_prefix="GPT2",
    language="LMHeadModel",
    fields=frozenset(
        {"n_positions", "n_embd", "n_layer", "n_head", "n_inner", "activation_function", "layer_norm_epsilon"}
        | {"attn_pdrop", "embd_pdrop", "resid_pdrop", "n_ctx", "reorder_and_upcast_attn"}
        | {"summary_activation", "summary_first_dropout", "summary_proj_to_labels"}
        | {"summary_type", "summary_use_proj"}
    ),
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "n_special": 0},
    trunk="transformer.",
    modules={"tokens": "wte", "positions": "wpe", "norm": "ln_f"},
    layer="h",
    norms={"attention_norm": "ln_1", "mlp_norm": "ln_2"},
    linears={"qkv": ("attn.c_attn",) * 3, "projection": ("attn.c_proj",), "up": ("mlp.c_fc",), "down": ("mlp.c_proj",)},
    buffers=(".attn.bias", ".attn.masked_bias"),
    transposed=True,
)
