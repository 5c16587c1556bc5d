"""Megatron's distributed checkpoints, `torch_dist` and `zarr`: global tensors kept in chunks."""

import io
import json
import math
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.models.nemo.archive import Archive

_ZARR_TYPES = {"<f4": torch.float32, "<f2": torch.float16, "bfloat16": torch.bfloat16}
_ZARR_CHOICES: dict[str, Any] = {"compressor": [None], "filters": [None], "order": ["C"], "dtype": _ZARR_TYPES}
_RECORD_MODULES = ("torch.distributed.", "megatron.core.dist_checkpointing.", "pathlib.")
_RECORD_NAMES = ("torch.serialization._get_layout", "builtins.getattr")  # how layouts and some enums are pickled


@dataclass(frozen=True)
class Chunked:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: list[tuple[tuple[int, ...], tuple[int, ...], Callable[[], Tensor]]]  # corner, size, reader

    def read(self, layer: int | None = None) -> Tensor:
        """The whole tensor, or one layer of those stacked on its first axis."""
        first, rows = (0, self.shape[0]) if layer is None else (layer, 1)
        whole = torch.empty((rows, *self.shape[1:]), dtype=self.dtype, device="cpu")
        filled = 0
        for corner, size, read in self.chunks:
            low, high = max(corner[0], first), min(corner[0] + size[0], first + rows)
            if low < high:
                rest = (slice(at, at + extent) for at, extent in zip(corner[1:], size[1:], strict=True))
                part = read().reshape(size)[low - corner[0] : high - corner[0]]
                filled += whole[slice(low - first, high - first), *rest].copy_(part).numel()
        if filled != whole.numel():
            raise UserError(f"the tensor {self.name} is incomplete")
        return whole if layer is None else whole[0]


class _Record:
    """Stands in for every class in `.metadata`, so that none of them is imported or called."""

    def __init__(self, *arguments: Any) -> None:
        self.state: Any = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if f"{module}.".startswith(_RECORD_MODULES) or f"{module}.{name}" in _RECORD_NAMES:
            return _Record
        raise UserError(f".metadata asks for {module}.{name}, which is not allowed")


def load(file: Any, **options: Any) -> Any:
    """`torch.load`, for tensors and plain data only."""
    try:
        with torch.serialization.safe_globals([io.BytesIO]):  # Transformer Engine's _extra_state, left unopened
            return torch.load(file, weights_only=True, **options)
    except pickle.UnpicklingError as error:
        raise UserError("a weight file holds more than tensors and plain data, which is not allowed") from error


def read_distributed(archive: Archive, folder: str, wanted: Callable[[str], bool]) -> Iterator[Chunked]:
    backend = json.loads(archive.read(f"{folder}/metadata.json"))["sharded_backend"]
    if backend not in ("torch_dist", "zarr"):
        raise UserError(f"sharded_backend={backend!r} is not supported")
    return (_zarr if backend == "zarr" else _torch_dist)(archive, folder, wanted)


def _torch_dist(archive: Archive, folder: str, wanted: Callable[[str], bool]) -> Iterator[Chunked]:
    metadata = _Unpickler(io.BytesIO(archive.read(f"{folder}/.metadata"))).load().state
    places = {(key.state["fqn"], key.state.get("offset")): at.state for key, at in metadata["storage_data"].items()}

    def read(name: str, corner: tuple[int, ...]) -> Tensor:
        place = places[name, corner]
        data = archive.read(f"{folder}/{place['relative_path']}", place["offset"], place["length"])
        return load(io.BytesIO(data), map_location="cpu").detach()

    for name, entry in metadata["state_dict_metadata"].items():
        if not wanted(name):
            continue
        if "chunks" not in getattr(entry, "state", ()):
            raise UserError(f"the entry {name} is not understood")
        properties = entry.state["properties"].state
        slices = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry.state["chunks"]]
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        yield Chunked(name, entry.state["size"], dtype, [(at, size, partial(read, name, at)) for at, size in slices])


def _zarr(archive: Archive, folder: str, wanted: Callable[[str], bool]) -> Iterator[Chunked]:
    """Megatron writes even, uncompressed chunks, each a file of raw numbers."""

    def read(file: str, dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(bytearray(archive.read(file)), dtype=dtype)

    for file in sorted(archive.names):
        name = file.removeprefix(f"{folder}/").removesuffix("/.zarray")
        if file != f"{folder}/{name}/.zarray" or not wanted(name):
            continue
        about = json.loads(archive.read(file))
        for key, allowed in _ZARR_CHOICES.items():
            if about[key] not in allowed:
                raise UserError(f"the zarr array {name} has {key}={about[key]!r}, which is not supported")
        shape, size, dtype = tuple(about["shape"]), tuple(about["chunks"]), _ZARR_TYPES[about["dtype"]]
        tensor = Chunked(name, shape, dtype, [])
        for index in product(*(range(math.ceil(whole / part)) for whole, part in zip(shape, size, strict=True))):
            corner = tuple(number * part for number, part in zip(index, size, strict=True))
            tensor.chunks.append((corner, size, partial(read, f"{folder}/{name}/{'.'.join(map(str, index))}", dtype)))
        yield tensor
