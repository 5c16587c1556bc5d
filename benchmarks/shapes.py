"""Models with random weights, and text of exact lengths for them. Nothing is downloaded."""

import json
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PretrainedConfig,
    PreTrainedTokenizerFast,
)

DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}


def _llama(vocabulary: int, hidden: int, ffn: int, layers: int, heads: int, kv_heads: int) -> dict:
    return {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    }


_GPT2 = {"model_type": "gpt2", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_LONG = {"head_dim": 128, "max_position_embeddings": 40960}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_EXPERTS |= {"tie_word_embeddings": False} | _LONG
SHAPES = {
    "distilgpt2": _GPT2 | {"n_layer": 6},
    "smollm2-135m": _llama(49152, 576, 1536, 30, 9, 3),
    "llama-1b": _llama(128256, 2048, 8192, 16, 32, 8),
    "qwen3-1.7b": _llama(151936, 2048, 6144, 28, 16, 8) | {"model_type": "qwen3"} | _LONG,
    "qwen3-8b": _llama(151936, 4096, 12288, 36, 32, 8) | {"model_type": "qwen3", "tie_word_embeddings": False} | _LONG,
    "qwen3-4b": _llama(151936, 2560, 9728, 36, 32, 8) | {"model_type": "qwen3"} | _LONG,
    "qwen3-30b-a3b": _llama(151936, 2048, 6144, 48, 32, 4) | _EXPERTS | {"moe_intermediate_size": 768},
    # Qwen3-30B-A3B at a quarter of its width and vocabulary with four layers, and Qwen3.5-2B likewise with eight.
    "experts-quarter": _llama(37984, 512, 1536, 4, 8, 1) | _EXPERTS | {"moe_intermediate_size": 192},
    "hybrid-quarter": _llama(62080, 512, 1536, 8, 2, 1)
    | {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_key_heads": 4, "linear_num_value_heads": 4},
    "llama-quarter": _llama(32064, 512, 2048, 16, 8, 2),  # Llama-3.2-1B's proportions at a quarter of its width
    "llama-half": _llama(32064, 1024, 4096, 8, 16, 4),  # and at half its width and depth
    "narrow": _llama(1024, 64, 128, 24, 4, 2),
    "shallow": _llama(1024, 512, 1024, 2, 8, 2),
    "tiny-llama": _llama(1024, 64, 128, 2, 4, 2),
    "tiny-gpt2": _GPT2 | {"vocab_size": 1024, "n_embd": 64, "n_layer": 3, "n_head": 4},
}
PUBLISHED = {
    "Qwen/Qwen3-8B": "qwen3-8b",
    "Qwen/Qwen3-4B-Instruct-2507": "qwen3-4b",
    "Qwen/Qwen3-30B-A3B": "qwen3-30b-a3b",
}


def config(shape: str, **changes: int) -> PretrainedConfig:
    return AutoConfig.for_model(**SHAPES[shape] | changes, bos_token_id=0, eos_token_id=0)


def build(shape: str, home: Path, device: str, seed: int = 0, classifier: bool = False) -> Path:
    folder = home / f"{shape}-{seed}-{'classifier' if classifier else 'language'}"
    if not folder.exists():
        # A classifier reads the last token that is not padding, so there padding must differ from EOS.
        made = config(shape, num_labels=1, pad_token_id=1) if classifier else config(shape)
        kind = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
        torch.manual_seed(seed)
        with torch.device(device):
            kind.from_config(made, dtype=DTYPES[device]).save_pretrained(folder)
        words = Tokenizer(models.WordLevel({f"w{n}.": n for n in range(made.vocab_size)}))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        pad = f"w{made.pad_token_id or 0}."
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0.", pad_token=pad).save_pretrained(folder)
    return folder


def derive(base: Path, folder: Path, eos_share: float) -> Path:
    """`base`, with a fraction of its vocabulary as EOS, so that a random model's completions have uneven lengths."""
    folder.mkdir(parents=True)
    for file in base.iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    size = AutoConfig.from_pretrained(base).vocab_size
    ends = [0, *range(size - int(eos_share * size), size)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder


def add_heads(folder: Path, width: int) -> None:
    """ILQL's heads, seeded, so that a peer can start from the same ones."""
    made, tensors = AutoConfig.from_pretrained(folder), {}
    torch.manual_seed(0)
    for name, size in {"v": 1, "q1": made.vocab_size, "q2": made.vocab_size}.items():
        layers = {"hidden": torch.nn.Linear(made.hidden_size, width), "output": torch.nn.Linear(width, size)}
        for head in [name] if name == "v" else [name, f"{name}_target"]:
            tensors |= {f"heads.{head}.{key}": x.clone() for key, x in torch.nn.ModuleDict(layers).state_dict().items()}
    save_file(tensors, folder / "heads.safetensors")
    (folder / "nemo_rl.json").write_text(
        json.dumps({"step": 0, "algorithm": {"q_head": "full", "q_heads": 2, "head_width": width}})
    )


def add_adapter(model: Path, folder: Path, rank: int) -> None:
    """A new LoRA adapter on every linear, for both sides to start from."""
    import peft

    torch.manual_seed(0)
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings).save_pretrained(folder)


def text(rng: random.Random, tokens: int) -> str:
    return "".join(f" w{rng.randrange(2, 500)}." for _ in range(tokens))
