"""From `config.json` to an architecture. A field is refused if transformers would act on it and we would not."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.families import FAMILIES

_SHARED = {"model_type", "vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id", "quantization_config"}
_QUANTIZATIONS = ("fp8", "mxfp4")
_FIXED = {"add_cross_attention": False, "is_encoder_decoder": False, "pruned_heads": {}}

# These say where a model came from or how other programs run it, not what it computes.
INERT = (
    {"_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype", "initializer_range"}
    | {"use_cache", "pad_token_id", "id2label", "label2id", "_num_labels", "problem_type", "return_dict"}
    | {"output_attentions", "output_hidden_states", "output_past", "chunk_size_feed_forward"}
    | {"gradient_checkpointing", "_attn_implementation_autoset", "task_specific_params", "tokenizer_class"}
    | {"transformers.js_config", "unsloth_fixed", "unsloth_version"}
    | {"do_sample", "max_length", "temperature", "top_k", "top_p"}
)


@cache
def _read_by_transformers(kind: str) -> frozenset[str]:
    """The fields that a model's own code reads, with the code that makes its masks, its cache and its RoPE."""
    kind = kind.removesuffix("_text")
    modules = ("masking_utils", "cache_utils", "modeling_rope_utils", f"models/{kind}/modeling_{kind}")
    code = "".join((files("transformers") / f"{module}.py").read_text(encoding="utf-8") for module in modules)
    read = re.findall(r"""config(?:\.|,\s*["'])(\w+)""", code)
    return frozenset({*read, "per_layer_config", "transformers_weights"})


def describe(fields: Mapping[str, Any]) -> Architecture:
    from transformers import AutoConfig

    if (kind := fields.get("model_type")) not in FAMILIES:
        raise UserError(f"model_type {kind!r} is not supported; these are: {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    fixed = {**_FIXED, **family.fixed}
    if (quantization := fields.get("quantization_config")) and quantization.get("quant_method") not in _QUANTIZATIONS:
        method = quantization.get("quant_method") or "an unnamed method"
        raise UserError(f"its quantization_config is for {method}. Only fp8 and mxfp4 weights can be read.")
    own = fields.get("text_config") or {} if family.multimodal else fields
    for name, value in own.items():
        if name in fixed and value != fixed[name]:
            raise UserError(f"the config field {name}={value!r} is not supported; only {fixed[name]!r} is")
    known = {*fixed, *family.fields, *_SHARED, *INERT}
    others = [name for name, value in own.items() if name not in known and value is not None]
    if refused := [name for name in others if name in _read_by_transformers(kind)]:
        raise UserError(
            f"the config field {' and '.join(map(repr, refused))} is not understood, and it changes what "
            "transformers computes"
        )
    try:
        config = AutoConfig.for_model(**copy.deepcopy(fields))
    except Exception as error:
        raise UserError(f"transformers refuses its config: {' '.join(str(error).split()):.300}") from error
    described = family.describe(config.text_config if family.multimodal else config)
    return replace(described, family=family, tied=config.tie_word_embeddings)
