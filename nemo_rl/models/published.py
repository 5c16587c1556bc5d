"""Between tensors as they are published and as the table names them: one plain matrix for each linear of each expert.

Files may be quantized, may hold all of a layer's experts in one tensor, and give a convolution an axis of length one.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl.models.architecture import Architecture
from nemo_rl.models.table import stored_shapes, weights
from nemo_rl.models.tensors import TensorFiles

type Read = Callable[[str], Tensor]

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


class Published(NamedTuple):
    name: str
    elements: int
    make: Callable[[Read], Tensor]  # from the table's tensors
    constant: bool  # it stays in fp32


def _fused_name(found: re.Match[str]) -> str:
    return f"{found[1]}.{'down' if found[3] == 'down' else 'gate_up'}_proj" + "_bias" * (found[4] == "bias")


def _is_convolution(a: Architecture, name: str) -> bool:
    return bool(a.delta_net) and name.endswith(a.family.tensors["conv"])


def _expert_view(a: Architecture, whole: Tensor, role: str) -> Tensor:
    """One linear of an expert, in that expert's part of a fused tensor."""
    interleaved = a.family.fused_experts == "interleaved"
    whole = whole.T if interleaved and whole.dim() == 2 else whole
    if role == "down":
        return whole
    return whole[int(role == "up") :: 2] if interleaved else whole.chunk(2)[role == "up"]


def _read_convolution(read: Callable[..., Tensor]) -> Tensor:
    return read(...).squeeze(1)


def adapt(files: TensorFiles, a: Architecture, shapes: dict[str, tuple[int, ...]]) -> None:
    """Make `files` give the tensors in `shapes`, wherever it holds them in another form."""
    _dequantize(files)
    used = set()
    for name in shapes:
        if _is_convolution(a, name) and len(stored := files.shapes.get(name, ())) == 3:
            files.derive(name, (stored[0], stored[2]), partial(_read_convolution, files.raw(name)))
        elif a.family.fused_experts and (found := _EXPERT.fullmatch(name)) and (fused := _fused_name(found)) in files:
            read, expert = files.raw(fused), int(found[2])
            shape = _expert_view(a, torch.empty(files.shapes[fused][1:], device="meta"), found[3]).shape
            if a.experts and files.shapes[fused][0] == a.experts.count:
                files.derive(name, shape, partial(_read_expert, a, read, expert, found[3]))
                used.add(fused)
    files.forget(used)


def _read_expert(a: Architecture, read: Callable[..., Tensor], expert: int, role: str) -> Tensor:
    return _expert_view(a, read(slice(expert, expert + 1))[0], role)


def _dequantize(files: TensorFiles) -> None:
    for name in list(files.shapes):
        if name.endswith(".weight_scale_inv") and (weight := name.removesuffix("_scale_inv")) in files:
            files.derive(weight, files.shapes[weight], partial(_from_fp8, files.raw(weight), files.raw(name)))
            files.forget([name])
        elif name.endswith("_blocks") and (scales := f"{name.removesuffix('_blocks')}_scales") in files:
            experts, rows, blocks, size = files.shapes[name]
            read = partial(_from_mxfp4, files.raw(name), files.raw(scales))
            files.derive(name.removesuffix("_blocks"), (experts, 2 * blocks * size, rows), read)
            files.forget([name, scales])


def _from_fp8(weight: Callable[..., Tensor], scales: Callable[..., Tensor]) -> Tensor:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(weight(...), scales(...), torch.float32)


def _from_mxfp4(blocks: Callable[..., Tensor], scales: Callable[..., Tensor], experts: slice = slice(None)) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks(experts), scales(experts))


def is_carried(a: Architecture, name: str) -> bool:
    """Whether a stored tensor belongs to a part of the model that is not trained, and passes to the export."""
    return bool(re.match(a.family.carried.format(layers=a.layers), name))


def published(a: Architecture, language: bool) -> Iterator[Published]:
    """The tensors of an export."""
    table, fused = weights(a, language), dict[str, list[re.Match[str]]]()
    constants = stored_shapes({name: weight for name, weight in table.items() if weight.constant})
    for name, shape in (shapes := stored_shapes(table)).items():
        if a.family.fused_experts and (found := _EXPERT.fullmatch(name)):
            fused.setdefault(_fused_name(found), []).append(found)
        else:
            yield Published(name, math.prod(shape), partial(_single, a, name), name in constants)
    for name, parts in fused.items():
        yield Published(
            name, len(parts) * math.prod(shapes[parts[0][0]]), partial(_fuse, a, parts, shapes[parts[0][0]]), False
        )


def _single(a: Architecture, name: str, read: Read) -> Tensor:
    return read(name).unsqueeze(1) if _is_convolution(a, name) else read(name)


def _fuse(a: Architecture, parts: list[re.Match[str]], shape: tuple[int, ...], read: Read) -> Tensor:
    assert a.experts
    each = (len(parts) // a.experts.count * shape[0], *shape[1:])
    whole = torch.empty(
        a.experts.count, *(each[::-1] if a.family.fused_experts == "interleaved" else each), device="cpu"
    )
    for found in parts:
        _expert_view(a, whole[int(found[2])], found[3]).copy_(read(found[0]))
    return whole
