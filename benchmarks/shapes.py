"""Models with random weights, and text of exact lengths for them. Nothing is downloaded."""

import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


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
    }


SHAPES = {
    "distilgpt2": {"model_type": "gpt2", "n_layer": 6},
    "smollm2-135m": _llama(49152, 576, 1536, 30, 9, 3),
    "llama-1b": _llama(128256, 2048, 8192, 16, 32, 8),
    "narrow": _llama(512, 32, 64, 12, 4, 2),
}


def build(shape: str, home: Path, device: str) -> Path:
    folder = home / shape
    if not folder.exists():
        config = AutoConfig.for_model(**SHAPES[shape], bos_token_id=0, eos_token_id=0)
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
        model.save_pretrained(folder)
        words = Tokenizer(models.WordLevel({f"w{n}.": n for n in range(config.vocab_size)}))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0.", pad_token="w0.").save_pretrained(folder)
    return folder


def text(rng: random.Random, tokens: int) -> str:
    return " ".join(f"w{rng.randrange(1, 500)}." for _ in range(tokens))


def spread(low: int, high: int, count: int) -> list[int]:
    return [round(low + (high - low) * n / (count - 1)) for n in range(count)]
