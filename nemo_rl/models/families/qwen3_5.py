"""Qwen3.5: gated delta nets between layers of gated attention, dense or with experts, and with or without vision."""

from dataclasses import replace
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Architecture, DeltaNet, Experts
from nemo_rl.models.families.llama import (
    EXPERT_FIELDS,
    LLAMA,
    LLAMA_FIELDS,
    QK_NORMS,
    attention_biases,
    experts_in,
    like_llama,
    shared_in,
)

_DELTA = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


def _dense(config: Any) -> Architecture:
    if unknown := set(config.layer_types) - {"linear_attention", "full_attention"}:
        raise UserError(f"the layer type {min(unknown)!r} is not supported")
    recurrent = frozenset(layer for layer, kind in enumerate(config.layer_types) if kind == "linear_attention")
    delta_net = DeltaNet(recurrent, *(getattr(config, f"linear_{name}") for name in _DELTA))
    own = {"qk_norm": "each head", "norm_offset": True, "output_gate": True, "delta_net": delta_net}
    return like_llama(config, TEXT, True, **attention_biases(config) | own)


def _with_experts(config: Any) -> Architecture:
    layers, width = frozenset(range(config.num_hidden_layers)), config.moe_intermediate_size
    shared = {"shared_width": config.shared_expert_intermediate_size, "shared_gate": True}
    return replace(
        _dense(config), experts=Experts(layers, config.num_experts, config.num_experts_per_tok, width, **shared)
    )


TEXT = replace(
    LLAMA,
    describe=_dense,
    class_prefix="Qwen3_5",
    fields=LLAMA_FIELDS
    | {"attention_bias", "layer_types", "full_attention_interval", *(f"linear_{x}" for x in _DELTA)},
    fixed={"hidden_act": "silu", "attn_output_gate": True},
    linears={
        **LLAMA.linears,
        "delta_inputs": tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "qkv", "qkv", "z", "b", "a")),
        "delta_projection": ("linear_attn.out_proj",),
    },
    tensors=QK_NORMS
    | {"conv": "linear_attn.conv1d.weight", "output_norm": "linear_attn.norm.weight"}
    | {"log_rate": "linear_attn.A_log", "step_bias": "linear_attn.dt_bias"},
    other_trunks=("model.", "model.language_model."),
    carried=r"mtp\.|model\.visual\.",
)
MOE_TEXT = replace(
    TEXT,
    describe=_with_experts,
    class_prefix="Qwen3_5Moe",
    fields=TEXT.fields | EXPERT_FIELDS | {"moe_intermediate_size", "shared_expert_intermediate_size"},
    linears={**TEXT.linears, **experts_in("mlp"), **shared_in("mlp.shared_expert")},
    tensors={**TEXT.tensors, "router": "mlp.gate", "shared_gate": "mlp.shared_expert_gate.weight"},
    fused_experts="stacked",
)
WHOLE, MOE_WHOLE = (
    replace(text, multimodal=True, language="ForConditionalGeneration", trunk="model.language_model.", other_trunks=())
    for text in (TEXT, MOE_TEXT)
)
