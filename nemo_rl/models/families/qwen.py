"""Qwen2 and Qwen2.5, with biases on queries, keys and values; and Qwen3, with norms on those, dense or with experts."""

from dataclasses import replace
from typing import Any

from nemo_rl.models.architecture import Architecture, Experts
from nemo_rl.models.families.llama import (
    EXPERT_FIELDS,
    LLAMA,
    LLAMA_FIELDS,
    QK_NORMS,
    SLIDING_FIELDS,
    attention_biases,
    experts_in,
    like_llama,
    windows,
)

_FIELDS = LLAMA_FIELDS | SLIDING_FIELDS


def _qwen2(config: Any) -> Architecture:
    return like_llama(config, QWEN2, qkv_bias=True, windows=windows(config))


def _qwen3(config: Any) -> Architecture:
    return like_llama(config, QWEN3, **attention_biases(config), qk_norm="each head", windows=windows(config))


def _qwen3_moe(config: Any) -> Architecture:
    layers, step = config.num_hidden_layers, config.decoder_sparse_step
    sparse = frozenset(range(step - 1, layers, step)) - set(config.mlp_only_layers)
    experts = Experts(
        sparse, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob
    )
    own = {"qk_norm": "each head", "windows": (config.sliding_window,) * layers, "experts": experts}
    return like_llama(config, QWEN3_MOE, **attention_biases(config) | own)


QWEN2 = replace(LLAMA, describe=_qwen2, class_prefix="Qwen2", fields=_FIELDS, fixed={"use_mrope": False})
QWEN3 = replace(
    LLAMA, describe=_qwen3, class_prefix="Qwen3", fields=_FIELDS | {"attention_bias"}, fixed={}, tensors=QK_NORMS
)
QWEN3_MOE = replace(
    QWEN3,
    describe=_qwen3_moe,
    class_prefix="Qwen3Moe",
    fields=QWEN3.fields
    | EXPERT_FIELDS
    | {"moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"},
    linears={**LLAMA.linears, **experts_in("mlp")},
    tensors=QK_NORMS | {"router": "mlp.gate"},
)
