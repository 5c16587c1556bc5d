"""StableLM: Llama with LayerNorm and partial RoPE. NeMo's later GPT models have this shape."""

from dataclasses import replace
from typing import Any

from nemo_rl.models.architecture import Architecture
from nemo_rl.models.families.llama import FIELDS, LLAMA, like_llama


def _describe(config: Any) -> Architecture:
    return like_llama(config, STABLELM, True, qkv_bias=config.use_qkv_bias)


STABLELM = replace(
    LLAMA,
    describe=_describe,
    class_prefix="StableLm",
    fields=FIELDS
    | {"num_key_value_heads", "layer_norm_eps", "partial_rotary_factor", "use_qkv_bias", "hidden_dropout"},
    fixed={"qk_layernorm": False, "use_parallel_residual": False},
)
