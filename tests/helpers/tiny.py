"""Small models with a character tokenizer, and data for them. Nothing is downloaded."""

import copy
import json
import random
import re

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

TOKENS = ["<s>", "<turn>", "</s>", *"abcdefghijklmnopqrstuvwxyz0123456789 \n"]  # 41, an odd count
EOS = 2
ENDS = [EOS, *(TOKENS.index(digit) for digit in "6789")]  # several, so that completions end at uneven lengths
HEAD_WIDTH = 12
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role[0] }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}"
)
SHARED = {"vocab_size": len(TOKENS), "bos_token_id": 0, "eos_token_id": EOS}
CONFIGS = {
    # Five layers divide evenly over neither two nor three stages.
    "gpt2": {"model_type": "gpt2", "n_embd": 32, "n_layer": 5, "n_head": 4, "n_positions": 64, **SHARED},
    "llama": {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 5,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "tie_word_embeddings": False,
        **SHARED,
    },
}
_LLAMA = CONFIGS["llama"]
_SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
CONFIGS |= {
    "gpt_neox": {name: x for name, x in _LLAMA.items() if name != "num_key_value_heads"}
    | {"model_type": "gpt_neox", "rotary_pct": 0.5},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 6, "num_key_value_heads": 1},
    "qwen2": _LLAMA | {"model_type": "qwen2", "rope_parameters": _YARN, "tie_word_embeddings": True} | _SLIDING,
    # Two tensor ranks cut through a query head and a key head, as they do in SmolLM2.
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 8, "num_attention_heads": 9, "num_key_value_heads": 3},
    "stablelm": _LLAMA | {"model_type": "stablelm", "partial_rotary_factor": 0.5, "use_qkv_bias": True},
}

_MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_KINDS = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"]
_GEMMA = _LLAMA | {"model_type": "gemma3_text", "head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 5}
_GEMMA |= {"layer_types": _KINDS, "tie_word_embeddings": True, "pad_token_id": None, "rope_local_base_freq": 50.0}
_GEMMA |= {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
_HYBRID = _LLAMA | {"model_type": "qwen3_5_text", "head_dim": 16, "linear_conv_kernel_dim": 3}
_HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_HYBRID |= {"rms_norm_eps": 1e-3}  # a random delta net's outputs can be so small that their norm magnifies rounding
_HYBRID |= {"layer_types": [kind.replace("sliding", "linear") for kind in _KINDS]}
_HYBRID["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_HYBRID["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_HYBRID_MIXTURE = {name: x for name, x in _HYBRID.items() if name != "intermediate_size"} | _MIXTURE
_HYBRID_MIXTURE |= {"model_type": "qwen3_5_moe_text", "num_experts": 4, "shared_expert_intermediate_size": 16}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
MIXTURES = {
    "qwen3_moe": _LLAMA
    | _MIXTURE
    | {"model_type": "qwen3_moe", "num_experts": 4, "mlp_only_layers": [1], "head_dim": 8},
    "mixtral": _LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 6, "intermediate_size": 12},
    "glm4_moe": _LLAMA
    | _MIXTURE
    | {"model_type": "glm4_moe", "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
    | {"head_dim": 8, "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    "qwen3_5_moe_text": _HYBRID_MIXTURE,
    "gpt_oss": _LLAMA
    | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 12}
    | {"head_dim": 8, "sliding_window": 5, "layer_types": _KINDS, "rope_parameters": _YARN | {"truncate": False}},
}
MULTIMODAL = {
    "gemma3": {"model_type": "gemma3", "text_config": _GEMMA, "mm_tokens_per_image": 1}
    | {"vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4, "patch_size": 2}},
    "qwen3_5": {"model_type": "qwen3_5", "text_config": _HYBRID, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "text_config": _HYBRID_MIXTURE, "vision_config": _QWEN_TOWER},
}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 4.0]}
FAMILIES = CONFIGS | MIXTURES | MULTIMODAL
FAMILIES |= {
    "gemma3_text": _GEMMA,
    "olmo3": _LLAMA
    | {"model_type": "olmo3", "sliding_window": 5, "layer_types": _KINDS, "pad_token_id": None}
    | {"rope_scaling": _YARN},
    "smollm3": _LLAMA | {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None},
    "phi3": _LLAMA
    | {"model_type": "phi3", "pad_token_id": None, "sliding_window": 7, "rope_parameters": _LONGROPE}
    | {"max_position_embeddings": 256, "original_max_position_embeddings": 64},
    "qwen3_5_text": _HYBRID,
}


def load_model(path, **options):
    """Hugging Face's model, with its vision tower if it has one."""
    multimodal = AutoConfig.from_pretrained(path).model_type in MULTIMODAL
    return (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_pretrained(path, **options)


def tokenizer(tokens=TOKENS, merges=()):
    characters = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges=list(merges)))
    characters.decoder = decoders.Fuse()
    made = PreTrainedTokenizerFast(tokenizer_object=characters, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    made.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    made.chat_template = TEMPLATE
    return made


DEEPSEEK_EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
_MARKER = re.compile(
    r"<[|\uff5c][^<>\s'\"]*>|<[a-z_]+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|</?think>|</?assistant>"
)
_ENDS = ["<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|eot|>", DEEPSEEK_EOS]
_ENDS += ["<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>", "</assistant>"]


def chat_tokenizer(template, base=False):
    """Bytes, a few merges and the template's markers as special tokens; and the EOS ids that its real model has."""
    merges = [("\u010a", "\u010a"), ("\u0120", "H"), ("e", "l"), (">", "\u010a"), (".", "\u010a")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    markers = sorted(set(_MARKER.findall(template)))
    eos = DEEPSEEK_EOS if "<\uff5cUser" in template else "</s>"
    made = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=eos, chat_template=template)
    made.add_special_tokens({"additional_special_tokens": markers})
    ends = (
        ["<|return|>", "<|call|>"]
        if "<|return|>" in markers
        else ["<|user|>", "<|observation|>"]
        if "[gMASK]" in template
        else _ENDS
    )
    return made, made.convert_tokens_to_ids([eos, *(end for end in ends if end in markers and not base)])


def encoder(template, base=False, date=None):
    from nemo_rl.data.encoder import ChatEncoder

    tokenizer, ends = chat_tokenizer(template, base)
    return ChatEncoder(tokenizer, frozenset(ends), len(tokenizer), "the model", date)


def save_chat_model(folder, template, base=False, positions=1024):
    tokenizer, ends = chat_tokenizer(template, base)
    shape = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": positions}
    save_model(folder, "llama", **shape, eos_token_id=ends, bos_token_id=tokenizer.bos_token_id)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_model(folder, family, heads=0, seed=0, classifier=False, **changes):
    """Every tensor is random, norms and biases too, so that none can be misplaced unseen."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        **copy.deepcopy(FAMILIES[family]) | changes | ({"num_labels": 1} if classifier else {})
    )
    language = AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM
    model = (AutoModelForSequenceClassification if classifier else language).from_config(config)
    with torch.no_grad():
        for parameter in [*model.parameters(), *(x for name, x in model.named_buffers() if "correction" in name)]:
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if heads:
        outputs = {"v": 1} | {f"q{n + 1}{t}": len(TOKENS) for n in range(heads) for t in ("", "_target")}
        shapes = {}
        for name, size in outputs.items():
            shapes[f"{name}.hidden.weight"], shapes[f"{name}.hidden.bias"] = (HEAD_WIDTH, 32), (HEAD_WIDTH,)
            shapes[f"{name}.output.weight"], shapes[f"{name}.output.bias"] = (size, HEAD_WIDTH), (size,)
        save_file({f"heads.{name}": 0.2 * torch.randn(x) for name, x in shapes.items()}, folder / "heads.safetensors")
        about = {"step": 0, "algorithm": {"q_heads": heads, "head_width": HEAD_WIDTH}}
        (folder / "nemo_rl.json").write_text(json.dumps(about))
    return str(folder)


def save_adapter(folder, base, layers=None, only=None):
    """A LoRA adapter of rank 3 made by PEFT, which changes the model from the start."""
    import peft

    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base)
    gpt2 = model.config.model_type == "gpt2"
    targets = (
        ["c_attn", "c_proj", "c_fc"] if gpt2 else [f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")]
    )
    targets = only or targets
    config = peft.LoraConfig(
        r=3,
        lora_alpha=6,
        target_modules=targets,
        layers_to_transform=layers,
        fan_in_fan_out=gpt2,
        init_lora_weights=False,
    )
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            parameter.mul_(0.3 if "lora_B" in name else 1)
    adapted.save_pretrained(folder)
    return str(folder)


def word(rng, shortest, longest):
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(shortest, longest)))


def dialogues(count=18):
    """Ragged, with shared prompts, empty answers and second turns."""
    rng = random.Random(0)
    prompts = [word(rng, 1, 1), word(rng, 5, 5), word(rng, 18, 18)]
    rows = []
    for number in range(count):
        turns = [rng.choice([*prompts, word(rng, 1, 9)]), word(rng, 0, 20 if number % 2 else 1)]
        turns += [word(rng, 1, 4), word(rng, 1, 6)] if number % 3 == 0 else []
        reward = rng.uniform(-1, 3)
        rows.append({"messages": turns, "reward": [1.5 - reward, 2 * reward] if number % 6 == 0 else reward})
    return rows


def answered(count=12):
    """Rows that serve every algorithm that learns from answers. Some share a prompt."""
    rng = random.Random(2)
    shared = word(rng, 7, 7)
    rows = [{"prompt": shared if n % 4 == 0 else word(rng, 1, 12)} for n in range(count)]
    return [
        row
        | {"completion": word(rng, 1, 14), "label": n % 3 > 0, "chosen": word(rng, 1, 14), "rejected": word(rng, 2, 9)}
        for n, row in enumerate(rows)
    ]


def prompts(count=9):
    rng = random.Random(1)
    return [word(rng, size, size) for size in [1, 5, 19, *rng.choices(range(1, 12), k=count)]][:count]


def vowels(outputs):
    return [sum(char in "aeiou0123" for char in output) - 0.1 * len(output) for output in outputs]


def has_vowel(outputs):
    """Many groups get equal rewards from it."""
    return [float(bool(set(output) & set("aeiou"))) for output in outputs]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def longer(first, second):
    return [0.5 if len(a) == len(b) else int(len(b) > len(a)) for a, b in zip(first, second, strict=True)]
