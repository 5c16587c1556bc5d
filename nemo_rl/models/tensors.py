"""Named tensors in safetensors files, whole or in slices. Only the bytes asked for are read."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.models import budgets
from nemo_rl.models.weight import TensorSlice

INDEX_FILE = "model.safetensors.index.json"

type Index = Mapping[str, Mapping[str, list[int]]]  # for each file's name, the shape of each of its keys
_BYTES_PER_KEY = 16 << 10  # which take several times as long to read as a key of a header takes to parse
_MOST_OPEN_FILES = 64


def header(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}") from error


class _OpenFiles:
    """Opening a file parses its whole header, so the files that were read last stay open.

    The pages that were read stay in memory while their file is open, so all are closed once enough has been read to
    pay for opening them again. A file with few `keys` is closed after every large tensor.
    """

    def __init__(self, keys: int) -> None:
        self._files: dict[Path, Any] = {}
        self._bytes_read, self._limit = 0, keys * _BYTES_PER_KEY

    def read(self, path: Path, key: str, part: Any) -> Tensor:
        """All of a tensor if `part` is `...`, and otherwise those slices of it."""
        if path not in self._files:
            self._files[path] = safe_open(path, "pt")
        tensor = self._files[path].get_tensor(key) if part is ... else self._files[path].get_slice(key)[part]
        self._bytes_read += tensor.nbytes
        if self._bytes_read > self._limit or len(self._files) > _MOST_OPEN_FILES:
            self._files, self._bytes_read = {}, 0
        return tensor


class TensorFiles:
    """A key is a tensor's name, or `name@row,column` for the slice that starts there."""

    def __init__(self, paths: Iterable[Path], rename: Callable[[str], str] = str, index: Index | None = None) -> None:
        """With an `index`, a file is opened only when a tensor is read from it."""
        self._slices: dict[str, list[tuple[Path, str, tuple[int, ...], list[int]]]] = defaultdict(list)
        self._derived: dict[str, Callable[..., Tensor]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        headers = {path: index[path.name] if index else header(path) for path in paths}
        self._open = _OpenFiles(max(map(len, headers.values()), default=0))
        for path, sizes in headers.items():
            for key, size in sizes.items():
                stored, _, corner = key.partition("@")
                name = rename(stored)
                offset = tuple(map(int, corner.split(","))) if corner else (0,) * len(size)
                self._slices[name].append((path, key, offset, size))
                ends = tuple(at + extent for at, extent in zip(offset, size, strict=True))
                self.shapes[name] = tuple(map(max, ends, self.shapes.get(name, ends)))

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def replace(self, name: str, others: "TensorFiles", other_name: str) -> None:
        """Take `name` from other files, or forget it if those do not have it."""
        self._slices[name] = others._slices[other_name]
        self.shapes.pop(name, None)
        self.shapes |= {name: others.shapes[other_name]} if other_name in others else {}

    def raw(self, name: str) -> Callable[..., Tensor]:
        """Reads a tensor that is stored whole, in its own dtype: all of it given `...`, or a slice of its rows."""
        if derived := self._derived.get(name):
            return lambda part: derived() if part is ... else derived(part)
        path, key, *_ = self._slices[name][0]
        return partial(self._open.read, path, key)

    def derive(self, name: str, shape: Iterable[int], make: Callable[..., Tensor]) -> None:
        """Have a function make the tensor whenever it is read."""
        self._derived[name], self.shapes[name] = make, tuple(shape)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            del self.shapes[name]

    def fill(self, piece: TensorSlice) -> None:
        if derived := self._derived.get(piece.name):
            piece.view.copy_(derived()[piece.region])
            return
        filled = 0
        for path, key, offset, size in self._slices[piece.name]:
            low = list(map(max, offset, piece.offset))
            high = [min(at + extent, want.stop) for at, extent, want in zip(offset, size, piece.region, strict=True)]
            if all(a < b for a, b in zip(low, high, strict=True)):
                theirs, ours = (
                    tuple(slice(a - at, b - at) for a, b, at in zip(low, high, corner, strict=True))
                    for corner in (offset, piece.offset)
                )
                filled += piece.view[ours].copy_(self._open.read(path, key, theirs)).numel()
        if filled != piece.view.numel():
            raise UserError(f"the stored tensor {piece.name} is missing or incomplete")

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        whole = torch.empty(self.shapes[name], dtype=dtype, device="cpu")
        self.fill(TensorSlice(name, (0,) * whole.dim(), whole))
        return whole

    def same(self, name: str, other: str) -> bool:
        """Whether two matrices are equal, read a few rows at a time."""
        if self.shapes[name] != self.shapes[other]:
            return False
        rows, columns = self.shapes[name]
        for start in range(0, rows, 1024):
            pair = torch.empty(2, min(1024, rows - start), columns, device="cpu")
            self.fill(TensorSlice(name, (start, 0), pair[0]))
            self.fill(TensorSlice(other, (start, 0), pair[1]))
            if not torch.equal(*pair):
                return False
        return True

    def expect(self, shapes: Mapping[str, tuple[int, ...]], owner: str, allowed: Iterable[str] = ()) -> None:
        """Refuse files that do not hold exactly these tensors, besides any of `allowed`."""
        if extra := self.shapes.keys() - shapes.keys() - set(allowed):
            raise UserError(f"{owner} has the tensor {min(extra)}, which is not understood")
        for name, shape in shapes.items():
            if name not in self:
                raise UserError(f"{owner} lacks the tensor {name}")
            if self.shapes[name] != shape:
                raise UserError(f"{owner} has {name} of shape {list(self.shapes[name])}, not {list(shape)}")


def slice_key(piece: TensorSlice) -> str:
    return f"{piece.name}@{','.join(map(str, piece.offset))}"


def write_tensors(
    tensors: Iterable[tuple[str, Tensor]], paths: Iterator[Path], file_bytes: int | None = None
) -> dict[str, Path]:
    """Write into as many of `paths` as are needed. Returns the file of each key."""
    homes: dict[str, Path] = {}
    held: dict[str, Tensor] = {}
    size = 0

    def flush() -> None:
        path = next(paths)
        try:
            save_file(held, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        homes.update(dict.fromkeys(held, path))
        held.clear()

    for key, tensor in tensors:
        if held and size + tensor.nbytes > (file_bytes or budgets.FILE_BYTES):
            flush()
            size = 0
        whole = tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        held[key] = tensor if whole else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        size += tensor.nbytes
    if held:
        flush()
    return homes


def write_model(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_bytes: int | None = None) -> None:
    """Write under Hugging Face's file names."""
    name_files(write_tensors(tensors, (folder / f"{number}.safetensors" for number in count()), file_bytes), folder)


def name_files(homes: Mapping[str, Path], folder: Path) -> None:
    """Give a model's files Hugging Face's names. `homes` has the file of each tensor.

    A folder with several safetensors files gets an index. Without one, vLLM and SGLang would load them all.
    """
    files = list(dict.fromkeys(homes.values()))
    names = {path: f"model-{number:05}-of-{len(files):05}.safetensors" for number, path in enumerate(files, 1)}
    names = names if len(files) > 1 else {files[0]: "model.safetensors"}
    if len(list(folder.glob("*.safetensors"))) > 1:
        size, places = sum(path.stat().st_size for path in files), {key: names[path] for key, path in homes.items()}
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2))
    for path, name in names.items():
        path.rename(folder / name)
