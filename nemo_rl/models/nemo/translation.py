"""The Hugging Face model that computes what a NeMo model does: its type, config and tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.models.nemo.config import Config
from nemo_rl.models.nemo.weights import Stored

_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_GPT2 = (
    {"tokens": "transformer.wte", "positions": "transformer.wpe", "norm": "transformer.ln_f", "output": "lm_head"}
    | {"layer": "transformer.h", "attention_norm": "ln_1", "mlp_norm": "ln_2"}
    | {"qkv": "attn.c_attn", "projection": "attn.c_proj", "fc1": "mlp.c_fc", "down": "mlp.c_proj"}
)
_NEOX = (
    {"tokens": "gpt_neox.embed_in", "norm": "gpt_neox.final_layer_norm", "output": "embed_out"}
    | {"layer": "gpt_neox.layers", "qkv": "attention.query_key_value", "projection": "attention.dense"}
    | {"fc1": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h", **_NORMS}
)
_LLAMA = (
    {"tokens": "model.embed_tokens", "norm": "model.norm", "output": "lm_head", "layer": "model.layers", **_NORMS}
    | {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm", "projection": "self_attn.o_proj"}
    | {"fc1": "mlp.gate_proj", "fc1_up": "mlp.up_proj", "down": "mlp.down_proj"}
)
_LINEARS = ("qkv", "projection", "fc1", "fc1_up", "down")


class Translation:
    def __init__(self, config: Config, weights: dict[str, Stored], vocabulary: int) -> None:
        self._config, self._weights, self._vocabulary = config, weights, vocabulary
        self._rows, self._hidden = self._stored("tokens.weight").shape
        if self._rows < vocabulary:
            raise UserError(f"its tokenizer has {vocabulary} tokens, and its embeddings only {self._rows}")
        self._head = self._stored("0.projection.weight").shape[1] // config.heads
        self._groups = (self._stored("0.qkv.weight").shape[0] // self._head - config.heads) // 2
        self._ffn = self._stored("0.down.weight").shape[1]
        self._context = config.context if config.rope else self._stored("positions.weight").shape[0]
        self._biased = {module for module in _LINEARS if f"0.{module}.bias" in weights}
        self._kind = self._choose()
        self._check_kind()
        self._check_tensors()

    def _stored(self, name: str) -> Stored:
        if name not in self._weights:
            raise UserError(f"the tensor {name} is missing")
        return self._weights[name]

    def _choose(self) -> str:
        config = self._config
        if not config.rope:
            return "gpt2"
        if not config.rms_norm:
            return "stablelm" if config.gated else "gpt_neox"
        if "0.q_norm.weight" in self._weights:
            return "qwen3"
        return "mistral" if config.window else "qwen2" if self._biased == {"qkv"} else "llama"

    def _check_kind(self) -> None:
        config, kind = self._config, self._kind
        ungated = {"gpt2", "gpt_neox"}
        traits = {  # whether the model has the trait, and the types that can
            "normalization=rmsnorm": (config.rms_norm, {"llama", "mistral", "qwen2", "qwen3"}),
            "a gated activation": (config.gated, {kind} - ungated),
            "an ungated activation": (not config.gated, ungated),
            "num_query_groups": (self._groups != config.heads, {kind} - ungated),
            "kv_channels": (self._head * config.heads != self._hidden, {"llama", "mistral", "qwen3"}),
            "rotary_percentage": (config.rope and config.rotary_fraction < 1, {"gpt_neox", "stablelm"}),
            "window_size": (config.window, {"mistral"}),
            "bias": (self._biased - {"qkv"}, {"llama", *ungated}),
            "qkv_bias": ("qkv" in self._biased, {kind} - {"mistral", "qwen3"}),
        }
        for trait, (present, kinds) in traits.items():
            if present and kind not in kinds:
                raise UserError(f"{trait} is not supported in a model that is otherwise like {kind}")
        if not 0 < self._groups <= config.heads or config.heads % self._groups:
            raise UserError(f"num_attention_heads={config.heads} does not fit {self._weights['0.qkv.weight'].origin}")

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the Hugging Face model needs, by our name and in its stored shape."""
        config, hidden, ffn = self._config, self._hidden, self._ffn
        apart = config.gated and "0.fc1_up.weight" in self._weights
        layer: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(_NORMS, (hidden,)),
            "qkv": ((config.heads + 2 * self._groups) * self._head, hidden),
            "projection": (hidden, config.heads * self._head),
            "fc1": (2 * ffn if config.gated and not apart else ffn, hidden),
            **({"fc1_up": (ffn, hidden)} if apart else {}),
            "down": (hidden, ffn),
            **dict.fromkeys(["q_norm", "k_norm"] if self._kind == "qwen3" else [], (self._head,)),
        }
        modules: dict[str, tuple[int, ...]] = {"tokens": (self._rows, hidden), "norm": (hidden,)}
        modules |= {} if config.rope else {"positions": (self._context, hidden)}
        modules |= {} if config.tied and "output.weight" not in self._weights else {"output": (self._rows, hidden)}
        modules |= {f"{number}.{name}": shape for number in range(config.layers) for name, shape in layer.items()}
        biased = set(_LINEARS) if self._kind in ("gpt2", "gpt_neox") else self._biased
        biased = biased | (set() if config.rms_norm else {"norm", *_NORMS})
        shapes = {f"{name}.weight": shape for name, shape in modules.items()}
        return shapes | {f"{name}.bias": shape[:1] for name, shape in modules.items() if name.split(".")[-1] in biased}

    def _check_tensors(self) -> None:
        shapes = self._shapes()
        for name, stored in self._weights.items():
            if name not in shapes:
                raise UserError(f"the tensor {stored.origin} has no place in {self._config.layers} {self._kind} layers")
            if stored.shape != shapes[name]:
                raise UserError(f"the tensor {stored.origin} has shape {list(stored.shape)}, not {list(shapes[name])}")
        present = {name.split(".", 1)[1] for name in self._weights}
        for name in shapes:
            if name.endswith(".weight") or (name[0].isdigit() and name.split(".", 1)[1] in present):
                self._stored(name)

    def fields(self) -> dict[str, Any]:
        config, kind = self._config, self._kind
        dtype = str(self._weights["tokens.weight"].dtype).removeprefix("torch.")
        shared = {"model_type": kind, "dtype": dtype, "vocab_size": self._vocabulary}
        shared |= {"tie_word_embeddings": config.tied}
        if config.rope is None:
            sizes = {"n_embd": self._hidden, "n_layer": config.layers, "n_head": config.heads, "n_inner": self._ffn}
            rest = {"activation_function": config.activation, "layer_norm_epsilon": config.norm_eps}
            return shared | sizes | {"n_positions": self._context} | rest
        fraction = {} if config.rms_norm else {"partial_rotary_factor": config.rotary_fraction}
        shared |= {
            "hidden_size": self._hidden,
            "intermediate_size": self._ffn,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            **({"num_key_value_heads": self._groups} if config.gated else {}),
            "max_position_embeddings": self._context,
            "hidden_act": config.activation,
            "rms_norm_eps" if config.rms_norm else "layer_norm_eps": config.norm_eps,
            "rope_parameters": config.rope | fraction,
        }
        qkv_bias = "qkv" in self._biased
        own: dict[str, dict[str, Any]] = {
            "gpt_neox": {"use_parallel_residual": False},
            "stablelm": {"use_qkv_bias": qkv_bias},
            "llama": {"head_dim": self._head, "attention_bias": qkv_bias, "mlp_bias": "down" in self._biased},
            "mistral": {"head_dim": self._head, "sliding_window": config.window},
            "qwen2": {},
            "qwen3": {"head_dim": self._head},
        }
        return shared | own[kind]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        names = {"gpt2": _GPT2, "gpt_neox": _NEOX}.get(self._kind, _LLAMA)
        dtype = self._weights["tokens.weight"].dtype
        for name, shape in self._shapes().items():
            *layer, module, part = name.split(".")
            stored = self._weights.get(name)  # only a bias can be absent
            tensor = stored.read() if stored else torch.zeros(shape, dtype=dtype, device="cpu")
            if module == "output" and self._config.tied:
                if not torch.equal(tensor, self._weights["tokens.weight"].read()):
                    raise UserError("share_embeddings_and_output_weights is set, but the two tensors differ")
                continue
            prefix = f"{names['layer']}.{layer[0]}." if layer else ""
            for target, piece in self._pieces(module, part, tensor, names).items():
                yield f"{prefix}{target}.{part}", piece.t() if layer and self._kind == "gpt2" else piece

    def _pieces(self, module: str, part: str, tensor: Tensor, names: dict[str, str]) -> dict[str, Tensor]:
        if module in ("tokens", "output"):
            tensor = tensor[: self._vocabulary]
        elif module.endswith("norm") and part == "weight" and self._config.gain_less_one:
            tensor = tensor.float() + 1  # in 16 bits, the sum would lose the low bits of the stored value
        elif module == "fc1" and len(tensor) > self._ffn:
            return {names["fc1"]: tensor[: self._ffn], names["fc1_up"]: tensor[self._ffn :]}
        elif module == "qkv" and self._kind != "gpt_neox":  # rows run group by group: queries, a key, a value
            sizes = [self._config.heads // self._groups * self._head, self._head, self._head]
            q, k, v = (rows.flatten(0, 1) for rows in tensor.unflatten(0, (self._groups, -1)).split(sizes, 1))
            if self._kind != "gpt2":
                return {"self_attn.q_proj": q, "self_attn.k_proj": k, "self_attn.v_proj": v}
            tensor = torch.cat([q, k, v])
        return {names[module]: tensor}
