"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from nemo_rl.models.architecture import Architecture, Experts
from nemo_rl.models.families.llama import (
    EXPERT_FIELDS,
    LLAMA,
    LLAMA_FIELDS,
    SLIDING_FIELDS,
    attention_biases,
    experts_in,
    like_llama,
    windows,
)


def _describe(config: Any) -> Architecture:
    layers = frozenset(range(config.num_hidden_layers))
    gate = getattr(config, "swiglu_alpha", 1.702), config.swiglu_limit
    experts = Experts(
        layers, config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, bias=True, clamped=gate
    )
    return like_llama(config, GPT_OSS, **attention_biases(config), windows=windows(config), sinks=True, experts=experts)


GPT_OSS = replace(
    LLAMA,
    describe=_describe,
    class_prefix="GptOss",
    fields=LLAMA_FIELDS | SLIDING_FIELDS | EXPERT_FIELDS | {"attention_bias", "swiglu_alpha", "swiglu_limit"},
    fixed={},
    linears={**LLAMA.linears, **experts_in("mlp")},
    tensors={"router": "mlp.router", "sinks": "self_attn.sinks"},
    fused_experts="interleaved",
)
