"""Qwen2 and Qwen2.5, with biases on queries, keys and values; and Qwen3, with norms on queries and keys."""

from dataclasses import replace
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.families.llama import LLAMA, LLAMA_FIELDS, like_llama

_FIELDS = LLAMA_FIELDS | {"use_sliding_window", "sliding_window", "max_window_layers", "layer_types"}


def _windows(config: Any) -> tuple[int | None, ...]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    if unknown := set(config.layer_types) - windows.keys():
        raise UserError(f"the layer type {min(unknown)!r} is not supported")
    return tuple(windows[kind] for kind in config.layer_types)


def _qwen2(config: Any) -> Architecture:
    return like_llama(config, QWEN2, qkv_bias=True, windows=_windows(config))


def _qwen3(config: Any) -> Architecture:
    bias = config.attention_bias
    return like_llama(config, QWEN3, qkv_bias=bias, projection_bias=bias, windows=_windows(config))


QWEN2 = replace(LLAMA, describe=_qwen2, class_prefix="Qwen2", fields=_FIELDS, fixed={"use_mrope": False})
QWEN3 = replace(
    LLAMA,
    describe=_qwen3,
    class_prefix="Qwen3",
    fields=_FIELDS | {"attention_bias"},
    fixed={},
    head_norms={"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"},
)
