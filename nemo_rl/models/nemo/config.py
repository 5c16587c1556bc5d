"""What a NeMo 1 or NeMo 2 config says that the tensors cannot. A `_target_` is only ever compared as text."""

from dataclasses import dataclass
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.nemo.archive import Archive

CONFIG_FILES = ("model_config.yaml", "context/model.yaml")

# The other NeMo 2 classes, such as Gemma's, change the model in their code.
_CLASSES = tuple(f"nemo.collections.llm.gpt.model.{name}." for name in ("base", "llama", "mistral", "qwen2", "qwen3"))
_OFF = (
    *("headscale", "rotary_interleaved", "apply_embedding_scaling", "apply_residual_connection_post_layernorm"),
    *("multi_latent_attention", "softmax_scale", "qk_l2_norm", "attention_output_gate", "mtp_num_layers"),
    *("window_attn_skip_freq", "no_rope_freq", "rope_scaling", "glu_linear_offset", "activation_func_clamp_value"),
    *("mcore_customization_config", "final_logit_softcapping", "attn_logit_softcapping", "drop_layers"),
)
_CHOICES: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("learned_absolute", "rope"),
    "normalization": ("layernorm", "layernorm1p", "low_precision_layernorm", "rmsnorm", "LayerNorm", "RMSNorm"),
    "transformer_block_type": ("pre_ln",),
    "attention_type": ("multihead",),
    "softmax_type": ("vanilla",),
    "normalize_attention_scores": (True,),
    "num_moe_experts": (0, 1),
}
_LAYER_SPECS = ("", "te_gpt", "modelopt", "decoder_block_gpt")
_GATES = {"geglu": "gelu", "reglu": "relu", "swiglu": "silu"}


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    context: int
    activation: str  # in Hugging Face's words
    gated: bool
    rms_norm: bool
    norm_eps: float
    gain_less_one: bool  # a norm stores its gain minus 1
    tied: bool
    rope: dict[str, Any] | None
    rotary_fraction: float
    window: int | None
    blocked_qkv: bool  # a shard holds all its queries, then keys, then values
    tokenizer: dict[str, Any]


def read_config(archive: Archive) -> Config:
    import yaml

    if not (name := next((name for name in CONFIG_FILES if name in archive.names), None)):
        raise UserError(f"it has neither {' nor '.join(CONFIG_FILES)}")
    whole = yaml.safe_load(archive.read(name))
    nemo2 = name == CONFIG_FILES[1]
    fields = {key: value for key, value in (whole["config"] if nemo2 else whole).items() if value is not None}
    _check(fields, nemo2)
    activation, gated = _activation(fields, nemo2)
    lengths = ("max_position_embeddings", "encoder_seq_length", "seq_length")
    return Config(
        layers=fields["num_layers"],
        heads=fields["num_attention_heads"],
        context=max(fields.get(key, 0) for key in lengths) or 512,
        activation=activation,
        gated=gated,
        rms_norm=fields.get("normalization", "").lower() == "rmsnorm",
        norm_eps=float(fields.get("layernorm_epsilon", 1e-5)),
        gain_less_one=fields.get("normalization") == "layernorm1p" or bool(fields.get("layernorm_zero_centered_gamma")),
        tied=fields.get("share_embeddings_and_output_weights", True),
        rope=_rope(fields, nemo2) if fields.get("position_embedding_type") == "rope" else None,
        rotary_fraction=float(fields.get("rotary_percent" if nemo2 else "rotary_percentage", 1)),
        # Megatron counts the earlier tokens only; Hugging Face counts the current one too.
        window=fields["window_size"][0] + 1 if fields.get("window_size", [-1])[0] >= 0 else None,
        blocked_qkv=bool(fields.get("megatron_legacy") and not fields.get("mcore_gpt")),
        tokenizer=whole.get("tokenizer") or {},
    )


def _check(fields: dict[str, Any], nemo2: bool) -> None:
    if "num_attention_heads" not in fields:
        raise UserError("its config has no num_attention_heads, so it is not a GPT model")
    if nemo2 and not fields["_target_"].startswith(_CLASSES):
        raise UserError(f"_target_={fields['_target_']} is not supported")
    if fields.get("mcore_gpt") and fields.get("name", "") not in _LAYER_SPECS:
        raise UserError(f"name={fields['name']!r} is not supported")
    for name, value in fields.items():
        if (name in _OFF and value) or (name in _CHOICES and value not in _CHOICES[name]):
            raise UserError(f"{name}={value!r} is not supported")


def _activation(fields: dict[str, Any], nemo2: bool) -> tuple[str, bool]:
    if nemo2:
        key, stated = "activation_func", fields["activation_func"]["_target_"]
        name, gated = stated.rpartition(".")[2], fields.get("gated_linear_unit", False)
        fused = fields.get("bias_activation_fusion", False)
    else:
        key, stated = "activation", fields.get("activation", "gelu")
        name, gated = _GATES.get(stated.removeprefix("fast-"), stated), stated.endswith("glu")
        fused = fields.get("bias_activation_fusion", fields.get("bias_gelu_fusion", True))
    if name not in ("gelu", "openai_gelu", "relu", "silu"):
        raise UserError(f"{key}={stated!r} is not supported")
    tanh = name == "openai_gelu" or fields.get("openai_gelu") or (name == "gelu" and fused)
    return "gelu_new" if tanh else name, gated


def _rope(fields: dict[str, Any], nemo2: bool) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(fields.get("rotary_base", 10000))}
    stretch = float(fields.get("seq_len_interpolation_factor", 1))
    if not fields.get("scale_factor" if nemo2 else "scale_positional_embedding"):
        return rope if stretch == 1 else rope | {"rope_type": "linear", "factor": stretch}
    if stretch != 1:
        raise UserError("seq_len_interpolation_factor is not supported together with Llama 3.1's rotary scaling")
    return rope | {
        "rope_type": "llama3",
        "factor": float(fields.get("scale_factor", 8)),
        "low_freq_factor": float(fields.get("low_freq_factor", 1)),
        "high_freq_factor": float(fields.get("high_freq_factor", 4)),
        "original_max_position_embeddings": fields.get("old_context_len", 8192),
    }
