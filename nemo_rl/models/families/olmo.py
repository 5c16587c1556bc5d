"""OLMo 3: norms after each block and none before, and norms over all heads of the queries and keys."""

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
    return like_llama(config, OLMO3, **attention_biases(config), windows=windows(config), qk_norm="all heads")


OLMO3 = replace(
    LLAMA,
    describe=_describe,
    class_prefix="Olmo3",
    fields=LLAMA_FIELDS | SLIDING_FIELDS | {"attention_bias"},
    fixed={},
    norms={"attention_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"},
    tensors=QK_NORMS,
)
