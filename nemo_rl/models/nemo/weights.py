"""A checkpoint's tensors, unsplit and under one set of names, such as `3.qkv.weight`. Each is read on demand."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.models.nemo.archive import Archive
from nemo_rl.models.nemo.config import Config
from nemo_rl.models.nemo.distributed import load, read_distributed

# Each name up to its `weight` or `bias`, in NeMo's legacy spelling and in Megatron-Core's.
_OUTER = {
    "embedding.word_embeddings.": "tokens",
    "embedding.position_embeddings.": "positions",
    "final_layernorm.": "norm",
    "output_layer.": "output",
    "word_embeddings.": "output",  # the last stage's copy of tied embeddings
}
_INNER = {
    **dict.fromkeys(["input_layernorm.", "self_attention.linear_qkv.layer_norm_"], "attention_norm"),
    **dict.fromkeys(["self_attention.query_key_value.", "attention.query_key_value."], "qkv"),
    "self_attention.linear_qkv.": "qkv",
    "self_attention.q_layernorm.": "q_norm",
    "self_attention.k_layernorm.": "k_norm",
    **dict.fromkeys(["self_attention.dense.", "attention.dense.", "self_attention.linear_proj."], "projection"),
    **dict.fromkeys(["post_attention_layernorm.", "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"], "mlp_norm"),
    **dict.fromkeys(["mlp.dense_h_to_4h.", "mlp.linear_fc1."], "fc1"),
    "mlp.dense_h_to_4h_2.": "fc1_up",
    **dict.fromkeys(["mlp.dense_4h_to_h.", "mlp.linear_fc2."], "down"),
}
_NAME = re.compile(
    r"(?:(?:model|module|language_model|encoder|decoder|transformer)\.)*(layers\.(?:(\d+)\.)?)?(.*)(weight|bias)"
)
_RANK_FILE = re.compile(r"(?:mp_rank_(\d+)/|tp_rank_(\d+)_pp_rank_(\d+)/)?model_weights\.ckpt")


@dataclass(frozen=True)
class Stored:
    origin: str  # its name in the checkpoint
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


def read_weights(archive: Archive, config: Config, data: bool) -> dict[str, Stored]:
    """Without `data`, only the shapes can be relied on."""
    folder = next((name for name in ("model_weights", "weights") if f"{name}/metadata.json" in archive.names), None)
    weights: dict[str, Stored] = {}
    for name, stored in _distributed(archive, folder) if folder else _ranks(archive, config, data):
        if stored.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise UserError(f"the tensor {stored.origin} is {stored.dtype}, which is not supported")
        if weights.setdefault(name, stored) is not stored:
            raise UserError(f"the tensor {stored.origin} repeats {weights[name].origin}")
    return weights


def _wanted(name: str) -> bool:
    return not re.search(r"^(chained_\d+\.)*optimizer\b|^rng_state|^rerun_state|_extra_state|\.inv_freq$", name)


def _parse(name: str) -> tuple[bool, int | None, str]:
    """Whether the tensor belongs to a layer, that layer's number if the name has one, and our name for it."""
    match = _NAME.fullmatch(name)
    if not match or not (module := (_INNER if match[1] else _OUTER).get(match[3])):
        raise UserError(f"the tensor {name} is not understood")
    return bool(match[1]), int(match[2]) if match[2] else None, f"{module}.{match[4]}"


def _distributed(archive: Archive, folder: str) -> Iterator[tuple[str, Stored]]:
    for tensor in read_distributed(archive, folder, _wanted):
        inner, layer, name = _parse(tensor.name)
        if inner and layer is None:
            for row in range(tensor.shape[0]):
                yield f"{row}.{name}", Stored(tensor.name, tensor.shape[1:], tensor.dtype, partial(tensor.read, row))
        else:
            yield f"{layer}.{name}" if inner else name, Stored(tensor.name, tensor.shape, tensor.dtype, tensor.read)


def _ranks(archive: Archive, config: Config, data: bool) -> Iterator[tuple[str, Stored]]:
    found = filter(None, map(_RANK_FILE.fullmatch, archive.names))
    files = {(int(match[3] or 0), int(match[1] or match[2] or 0)): match[0] for match in found}
    if not files:
        raise UserError("it has no model_weights.ckpt, model_weights/ or weights/")
    stages, ranks = (max(axis) + 1 for axis in zip(*files, strict=True))
    if len(files) != stages * ranks:
        raise UserError(f"it has {len(files)} weight files for {ranks} tensor ranks and {stages} pipeline stages")
    first = 0
    for stage in range(stages):
        states = [_state(archive, files[stage, rank], data) for rank in range(ranks)]
        names = {key: _parse(key) for key in sorted(set().union(*states)) if _wanted(key)}
        layers = sorted({layer for _, layer, _ in names.values() if layer is not None})
        halved = config.gated and all(name != "fc1_up.weight" for _, _, name in names.values())
        for key, (_, layer, name) in names.items():
            shards = [state[key] for state in states]
            whole = _join([shard.to("meta") for shard in shards], name, config, halved)
            stored = Stored(key, tuple(whole.shape), whole.dtype, partial(_join, shards, name, config, halved))
            yield name if layer is None else f"{first + layers.index(layer)}.{name}", stored
        first += len(layers)


def _state(archive: Archive, file: str, data: bool) -> dict[str, Tensor]:
    if data:
        state = load(archive.unpacked(file), map_location="cpu", mmap=True)
    else:
        with archive.open(file) as stream:
            state = load(stream, map_location="meta")
    return state.get("state_dict", state)


def _join(shards: list[Tensor], name: str, config: Config, halved: bool) -> Tensor:
    """One tensor from those of the tensor ranks, laid out as in a distributed checkpoint."""
    module = name.partition(".")[0]
    if name in ("projection.weight", "down.weight"):
        return torch.cat(shards, 1)
    if module == "fc1" and halved:  # each shard has its own gate and up halves
        return torch.cat([shard.unflatten(0, (2, -1)) for shard in shards], 1).flatten(0, 1)
    if module == "qkv" and config.blocked_qkv:
        heads = config.heads // len(shards)
        return torch.cat([shard.unflatten(0, (3, heads, -1)).transpose(0, 1) for shard in shards]).flatten(0, 2)
    return torch.cat(shards) if module in ("tokens", "output", "qkv", "fc1", "fc1_up") else shards[0]
