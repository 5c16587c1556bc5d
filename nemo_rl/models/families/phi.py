"""Phi-3 and Phi-4: Llama with fused projections."""

from dataclasses import replace
from typing import Any

from nemo_rl.models.architecture import Architecture
from nemo_rl.models.families.llama import LLAMA, LLAMA_FIELDS, like_llama


def _describe(config: Any) -> Architecture:
    return like_llama(config, PHI3, True, windows=(config.sliding_window,) * config.num_hidden_layers)


PHI3 = replace(
    LLAMA,
    describe=_describe,
    class_prefix="Phi3",
    fields=LLAMA_FIELDS | {"sliding_window", "original_max_position_embeddings", "resid_pdrop", "embd_pdrop"},
    fixed={"attention_bias": False, "mlp_bias": False},
    linears={**LLAMA.linears, "qkv": ("self_attn.qkv_proj",) * 3, "up": ("mlp.gate_up_proj",) * 2},
)
