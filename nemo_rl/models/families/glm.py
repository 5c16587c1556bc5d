"""GLM-4.5 and its successors: a sigmoid router over groups of experts, shared experts, and dense first layers."""

from dataclasses import replace
from typing import Any

from nemo_rl.models.architecture import Architecture, Experts
from nemo_rl.models.families.llama import (
    EXPERT_FIELDS,
    LLAMA,
    LLAMA_FIELDS,
    QK_NORMS,
    experts_in,
    like_llama,
    shared_in,
)


def _describe(config: Any) -> Architecture:
    experts = Experts(
        frozenset(range(config.first_k_dense_replace, config.num_hidden_layers)),
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        config.norm_topk_prob,
        sigmoid=True,
        groups=config.n_group,
        kept_groups=config.topk_group,
        scale=config.routed_scaling_factor,
        shared_width=config.n_shared_experts * config.moe_intermediate_size,
    )
    norm = "each head" if config.use_qk_norm else None
    return like_llama(config, GLM4_MOE, True, qkv_bias=config.attention_bias, qk_norm=norm, experts=experts)


GLM4_MOE = replace(
    LLAMA,
    describe=_describe,
    class_prefix="Glm4Moe",
    fields=LLAMA_FIELDS
    | EXPERT_FIELDS
    | {"attention_bias", "use_qk_norm", "first_k_dense_replace", "n_routed_experts", "n_shared_experts", "n_group"}
    | {"topk_group", "moe_intermediate_size", "norm_topk_prob", "routed_scaling_factor", "num_nextn_predict_layers"},
    fixed={},
    linears={**LLAMA.linears, **experts_in("mlp"), **shared_in("mlp.shared_experts")},
    tensors=QK_NORMS | {"router": "mlp.gate", "correction": "mlp.gate.e_score_correction_bias"},
    carried=r"model\.layers\.{layers}\.",  # the layer that predicts a further token
)
