"""Tiny checkpoints in NeMo's formats, and NeMo's forward pass written out on their unsplit tensors."""

import io
import json
import pickle
import tarfile
from functools import cache
from itertools import product

import sentencepiece
import tiny
import torch
import torch.nn.functional as F
import yaml
from tokenizers import ByteLevelBPETokenizer
from torch.distributed.checkpoint import filesystem, metadata

ROWS = 384  # of the padded vocabulary
BASE = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
BASE |= {"max_position_embeddings": 64, "layernorm_epsilon": 1e-3}
ROPE = {"position_embedding_type": "rope", "bias_activation_fusion": False}
GATED = ROPE | {"activation": "fast-swiglu", "bias": False, "share_embeddings_and_output_weights": False}
LLAMA = GATED | {"mcore_gpt": True, "normalization": "rmsnorm", "num_query_groups": 2, "rotary_base": 500}
MODELS = {  # by the Hugging Face type that each becomes
    "gpt2": {},
    "gpt_neox": ROPE | {"rotary_percentage": 0.5},
    "stablelm": GATED | {"normalization": "layernorm1p", "rotary_percentage": 0.5},
    "llama": LLAMA,
    "mistral": LLAMA | {"window_size": [3, 0]},
    "qwen2": LLAMA | {"qkv_bias": True},
    "qwen3": LLAMA | {"qk_layernorm": True, "kv_channels": 16},
}
CORE_NAMES = {
    "encoder.": "decoder.",
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "query_key_value": "linear_qkv",
    "self_attention.dense": "self_attention.linear_proj",
    "post_attention_layernorm.": "mlp.linear_fc1.layer_norm_",
    "dense_h_to_4h": "linear_fc1",
    "dense_4h_to_h": "linear_fc2",
}
TEXT = [" ".join(tiny.prompts(40)[start::7]) + " 0123456789" for start in range(7)]


def save_nemo(path, family="gpt2", **options):
    """One `.nemo` with a working tokenizer. The options are those of `Checkpoint`."""
    return str(Checkpoint(family, **options).pack(path))


def sizes(config):
    heads = config["num_attention_heads"]
    return heads, config.get("num_query_groups", heads), config.get("kv_channels", config["hidden_size"] // heads)


def random_weights(config, dtype):
    """Under the legacy names, as one rank would hold them."""
    hidden, ffn, activation = config["hidden_size"], config["ffn_hidden_size"], config.get("activation", "gelu")
    heads, groups, head = sizes(config)
    layer = {
        "input_layernorm": (hidden,),
        "self_attention.query_key_value": ((heads + 2 * groups) * head, hidden),
        "self_attention.dense": (hidden, heads * head),
        "post_attention_layernorm": (hidden,),
        "mlp.dense_h_to_4h": (2 * ffn if activation.startswith("fast-") else ffn, hidden),
        "mlp.dense_4h_to_h": (hidden, ffn),
    }
    if activation in ("swiglu", "geglu", "reglu"):
        layer["mlp.dense_h_to_4h_2"] = (ffn, hidden)
    if config.get("qk_layernorm"):
        layer |= {"self_attention.q_layernorm": (head,), "self_attention.k_layernorm": (head,)}
    modules = {f"encoder.layers.{n}.{name}": x for n in range(config["num_layers"]) for name, x in layer.items()}
    modules |= {"embedding.word_embeddings": (ROWS, hidden), "encoder.final_layernorm": (hidden,)}
    if "position_embedding_type" not in config:
        modules["embedding.position_embeddings"] = (config["max_position_embeddings"], hidden)
    if not config.get("share_embeddings_and_output_weights", True):
        modules["output_layer"] = (ROWS, hidden)
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in modules.items():
        norm = name.endswith("layernorm")
        centre = norm and config.get("normalization") != "layernorm1p"
        weights[f"{name}.weight"] = 0.2 * torch.randn(shape, generator=generator) + centre
        linear = config.get("bias", True) or (config.get("qkv_bias") and name.endswith("query_key_value"))
        if config.get("normalization") != "rmsnorm" if norm else linear and "layers" in name:
            weights[f"{name}.bias"] = 0.2 * torch.randn(shape[0], generator=generator)
    return {name: tensor.to(dtype) for name, tensor in weights.items()}


def rotate(config, x):
    width = int(x.shape[-1] * config.get("rotary_percentage", 1))
    speeds = config.get("rotary_base", 10000) ** -(torch.arange(0, width, 2).double() / width)
    if config.get("scale_positional_embedding"):  # slow pairs are slowed 8 times more, fast ones not at all
        kept = ((config["old_context_len"] * speeds / (2 * torch.pi) - 1) / (4 - 1)).clamp(0, 1)
        speeds = speeds * (kept + (1 - kept) / 8)
    angles = (torch.arange(len(x))[:, None, None] * speeds) / config.get("seq_len_interpolation_factor", 1)
    a, b = x[..., :width].chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), x[..., width:]], -1)


def logits(config, weights, ids):
    w = {name: tensor.double() for name, tensor in weights.items()}
    (heads, groups, head), kind, activation = sizes(config), config.get("normalization"), config.get("activation", "")
    behind = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
    unseen = (behind < 0) | (behind > config.get("window_size", [len(ids)])[0])

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(name, x):
        x = x if kind == "rmsnorm" else x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + config["layernorm_epsilon"]).sqrt()
        return x * (w[f"{name}.weight"] + (kind == "layernorm1p")) + w.get(f"{name}.bias", 0)

    def attention(at, x):
        mixed = linear(at + "query_key_value", x).view(len(ids), groups, -1, head)
        q = mixed[:, :, :-2].flatten(1, 2)
        k, v = (mixed[:, :, index].repeat_interleave(heads // groups, 1) for index in (-2, -1))
        if config.get("qk_layernorm"):
            q, k = norm(at + "q_layernorm", q), norm(at + "k_layernorm", k)
        if "position_embedding_type" in config:
            q, k = rotate(config, q), rotate(config, k)
        scores = (torch.einsum("qhd,khd->hqk", q, k) / head**0.5).masked_fill(unseen, -torch.inf)
        return linear(at + "dense", torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))

    def mlp(at, x):
        inner, up = linear(at + "dense_h_to_4h", x), 1
        if activation.endswith("glu"):
            inner, up = inner.chunk(2, -1) if "fast" in activation else (inner, linear(at + "dense_h_to_4h_2", x))
        form = "tanh" if config.get("bias_activation_fusion", True) else "none"
        inner = F.silu(inner) if "swiglu" in activation else F.gelu(inner, approximate=form)
        return linear(at + "dense_4h_to_h", inner * up)

    x = w["embedding.word_embeddings.weight"][ids]
    if "position_embedding_type" not in config:
        x = x + w["embedding.position_embeddings.weight"][: len(ids)]
    for at in (f"encoder.layers.{number}." for number in range(config["num_layers"])):
        x = x + attention(at + "self_attention.", norm(at + "input_layernorm", x))
        x = x + mlp(at + "mlp.", norm(at + "post_attention_layernorm", x))
    return norm("encoder.final_layernorm", x) @ w.get("output_layer.weight", w["embedding.word_embeddings.weight"]).T


@cache
def sentencepiece_model(**options):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "minloglevel": 2} | options
    options |= {"user_defined_symbols": ["<extra_id_1>"], "hard_vocab_limit": False, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXT), model_writer=model, **options)
    return model.getvalue()


@cache
def byte_pairs():
    made = ByteLevelBPETokenizer()
    words = tiny.prompts(40)  # no digits, which Qwen2's tokenizer would split otherwise
    made.train_from_iterator(words, 300, min_frequency=1, show_progress=False, special_tokens=["<|endoftext|>"])
    return made


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def core_name(name):
    for old, new in CORE_NAMES.items():
        name = name.replace(old, new)
    return name


class Checkpoint:
    """`form` is ranks, torch_dist, zarr or nemo2. `files` can be edited before `pack` or `unpacked`."""

    def __init__(self, family="gpt2", form="ranks", tp=1, pp=1, dtype=torch.float32, extra=(), **changes):
        self.config = BASE | MODELS[family] | changes
        self.weights = random_weights(self.config, dtype) | dict(extra)
        self.tp, self.pp, self.files = tp, pp, {}
        if form == "ranks":
            self._ranks()
        else:
            folder, prefix = ("weights", "module.") if form == "nemo2" else ("model_weights", "model.")
            backend = "zarr" if form == "zarr" else "torch_dist"
            self.files[f"{folder}/metadata.json"] = json.dumps({"sharded_backend": backend}).encode()
            (self._zarr if form == "zarr" else self._torch_dist)(folder, self._stacked(prefix))
        if form == "nemo2":
            self._context()
        else:
            tokenizer = self._byte_pairs() if family in ("gpt2", "qwen2") else self._sentencepiece()
            self.files["model_config.yaml"] = yaml.safe_dump({"tokenizer": tokenizer} | self.config).encode()

    def _sentencepiece(self):
        self.files["0a1b_tokenizer.model"] = sentencepiece_model()
        return {"library": "sentencepiece", "type": None, "model": "nemo:0a1b_tokenizer.model"}

    def _byte_pairs(self):
        model = json.loads(byte_pairs().to_str())["model"]
        self.files["2c_vocab.json"] = json.dumps(model["vocab"]).encode()
        self.files["3d_merges.txt"] = "\n".join(["#version: 0.2", *map(" ".join, model["merges"])]).encode()
        files = {"vocab_file": "nemo:2c_vocab.json", "merge_file": "nemo:3d_merges.txt"}
        return {"library": "megatron", "type": "GPT2BPETokenizer", **files}

    def _context(self):
        config = dict(self.config)
        kind, activation = config.pop("normalization", ""), config.pop("activation", "gelu")
        function = "torch.nn.functional.silu" if "swiglu" in activation else "torch._C._nn.gelu"
        config = {"_target_": "nemo.collections.llm.gpt.model.base.GPTConfig", "bias_activation_fusion": True} | config
        config |= {"activation_func": {"_call_": False, "_target_": function}, "gated_linear_unit": "glu" in activation}
        config["normalization"] = "RMSNorm" if kind == "rmsnorm" else "LayerNorm"
        config["layernorm_zero_centered_gamma"] = kind == "layernorm1p"
        config["rotary_percent"] = config.pop("rotary_percentage", 1.0)
        config["seq_length"] = config.pop("max_position_embeddings")
        config |= {"scale_factor": 8.0} if config.pop("scale_positional_embedding", False) else {}
        tokenizer = {"_target_": "nemo.collections.common.tokenizers.huggingface.auto_tokenizer.AutoTokenizer"}
        tokenizer["pretrained_model_name"] = "nemo_tokenizer"
        self.files["context/model.yaml"] = yaml.safe_dump({"config": config, "tokenizer": tokenizer}).encode()
        about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
        self.files["context/nemo_tokenizer/tokenizer_config.json"] = json.dumps(about).encode()
        self.files["context/nemo_tokenizer/tokenizer.json"] = byte_pairs().to_str().encode()

    def _shard(self, name, tensor, rank):
        if name.endswith(("dense.weight", "dense_4h_to_h.weight")):
            return tensor.chunk(self.tp, 1)[rank]
        if "dense_h_to_4h" in name and self.config.get("activation", "").startswith("fast-"):
            return torch.cat([half.chunk(self.tp)[rank] for half in tensor.chunk(2)])
        if "query_key_value" in name and self.config.get("megatron_legacy"):
            blocks = tensor.chunk(self.tp)[rank].split(sizes(self.config)[2])
            return torch.cat(blocks[0::3] + blocks[1::3] + blocks[2::3])
        split = any(part in name for part in ("word_embeddings", "output_layer", "query_key_value", "dense_h_to_4h"))
        return tensor.chunk(self.tp)[rank] if split else tensor

    def _ranks(self):
        core, each = self.config.get("mcore_gpt"), self.config["num_layers"] // self.pp
        for rank, stage in product(range(self.tp), range(self.pp)):
            state = {}
            for name, tensor in self.weights.items():
                home, parts = 0 if name.startswith("embedding") else self.pp - 1, name.split(".")
                if parts[1] == "layers":
                    home, parts[2] = int(parts[2]) // each, str(int(parts[2]) % each)
                if home == stage:
                    key = "model.module." + core_name(".".join(parts))
                    key = key if core else "model.language_model." + ".".join(parts)
                    state[key] = self._shard(name, tensor, rank).clone()
            if 0 < stage == self.pp - 1 and "output_layer.weight" not in self.weights:
                copy = self.weights["embedding.word_embeddings.weight"].chunk(self.tp)[rank].clone()
                state["model.module.output_layer.weight" if core else "model.word_embeddings.weight"] = copy
            if core:
                state["model.module.decoder.layers.0.mlp.linear_fc1._extra_state"] = io.BytesIO(saved(None))
            elif "position_embedding_type" in self.config:
                state["model.language_model.rotary_pos_emb.inv_freq"] = torch.ones(2)
            folder = f"tp_rank_{rank:02}_pp_rank_{stage:03}/" if self.pp > 1 else f"mp_rank_{rank:02}/" * (self.tp > 1)
            self.files[folder + "model_weights.ckpt"] = saved(state)

    def _stacked(self, prefix):
        """Each global tensor, and the size of its chunks."""
        for name, weight in {**self.weights, "optimizer": torch.zeros(4)}.items():
            tensor, size = weight, list(self._shard(name, weight, 0).shape)
            if ".layers.0." in name:
                layers = range(self.config["num_layers"])
                tensor, size = torch.stack([self.weights[name.replace(".0.", f".{n}.")] for n in layers]), [1, *size]
            elif ".layers." in name:
                continue
            key = "optimizer.state.exp_avg.model.x" if name == "optimizer" else prefix + core_name(name)
            corners = product(*(range(0, whole, part) for whole, part in zip(tensor.shape, size, strict=True)))
            chunks = {at: tensor[tuple(slice(a, a + b) for a, b in zip(at, size, strict=True))] for at in corners}
            yield key.replace(".layers.0.", ".layers."), tensor, size, chunks

    def _torch_dist(self, folder, tensors):
        entries = {"model.decoder.layers.mlp.linear_fc1._extra_state/shard_0_4": metadata.BytesStorageMetadata()}
        places, data = {}, b""
        for name, tensor, size, chunks in tensors:
            slices = [metadata.ChunkStorageMetadata(torch.Size(at), torch.Size(size)) for at in chunks]
            entries[name] = metadata.TensorStorageMetadata(
                metadata.TensorProperties(tensor.dtype), tensor.shape, slices
            )
            for at, chunk in chunks.items():
                blob = saved(chunk.clone())
                places[metadata.MetadataIndex(name, at)] = filesystem._StorageInfo("__0_0.distcp", len(data), len(blob))
                data += blob
        self.files[f"{folder}/__0_0.distcp"] = data
        self.files[f"{folder}/.metadata"] = pickle.dumps(metadata.Metadata(entries, storage_data=places))

    def _zarr(self, folder, tensors):
        for name, tensor, size, chunks in tensors:
            dtype = {torch.float32: "<f4", torch.bfloat16: "bfloat16"}[tensor.dtype]
            about = {"shape": list(tensor.shape), "chunks": size, "dtype": dtype, "order": "C", "zarr_format": 2}
            self.files[f"{folder}/{name}/.zarray"] = json.dumps(about | {"compressor": None, "filters": None}).encode()
            for at, chunk in chunks.items():
                index = ".".join(str(a // b) for a, b in zip(at, size, strict=True))
                self.files[f"{folder}/{name}/{index}"] = chunk.contiguous().view(torch.uint8).numpy().tobytes()

    def pack(self, path, mode="w"):
        with tarfile.open(path, mode) as tar:
            for name, data in self.files.items():
                member = tarfile.TarInfo(f"./{name}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        return path

    def unpacked(self, folder):
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder
