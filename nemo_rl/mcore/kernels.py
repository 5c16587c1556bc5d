"""The choice of kernel for each device."""

import math
import os
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

_ONEDNN = torch.backends.mkldnn.is_available() and os.environ.get("NEMO_RL_ONEDNN") != "0"
_ONEDNN_PART = 1 << 21  # elements of a result that are made before they are added up
_ONEDNN_WEIGHTS = 1 << 17  # with fewer, preparing a kernel for each new shape costs more than it saves

# oneDNN and PyTorch's wrapper of it each keep 1,024 kernels of half a MiB, and every micro-batch has new shapes.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY") if _ONEDNN else ():
    os.environ.setdefault(_cache, "64")


@cache
def compiled_extension(name: str, device: torch.device) -> bool:
    """Whether a CUDA extension can be used. Apex may be installed without its own, as plain Python."""
    try:
        return device.type == "cuda" and bool(import_module(name))
    except ImportError:
        return False


def takes_triton(x: Tensor) -> bool:
    """Triton supports GPUs from Ampere on. Older ones run the PyTorch form of each kernel."""
    return x.is_cuda and _is_ampere_or_later(x.device)


@cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def takes_onednn(weight: Tensor) -> bool:
    return _ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _ONEDNN_WEIGHTS


def affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer with no gradient.

    PyTorch gives fp32 on a CPU to its BLAS, which oneDNN outruns on a few rows, and on AMD's CPUs on any.
    """
    if not takes_onednn(weight):
        return linear(x, weight, bias)
    if len(x) <= 64 and (spare := -len(x) % 16) < 8 and bias is None and weight.is_contiguous():
        # It copies the second operand into blocks of 16 rows, which for the weights would cost more than the product.
        return _transposed(_product(weight, pad(x, (0, 0, 0, spare))))[: len(x)]
    return _product(x, weight, bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in fp32 on a CPU, for shapes that recur often enough to be worth a kernel of their own."""
    return _product(left, right.T) if _ONEDNN else left @ right


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def precise_affine(x: Tensor, weight: Tensor) -> Tensor:
    """With an fp32 result. Rounded to bf16, a logit near 100 would be off by up to 0.25."""
    if x.dtype != torch.float32 and x.device.type == "cuda":
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return affine(x.float(), weight.float())


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` is fp32, with no temporary of its size."""
    if left.dtype != torch.float32 and left.device.type == "cuda":
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    elif left.dtype == torch.float32 and takes_onednn(total):
        rows = max(1, _ONEDNN_PART // total.shape[1])
        for part, factor in zip(total.split(rows), left.split(rows), strict=True):
            part.add_(product(_transposed(factor.T), right))
    else:
        total.addmm_(left.float(), right.float())


def _transposed(x: Tensor) -> Tensor:
    """`x.T.contiguous()`, through the one CPU kernel that vectorises it: a shuffle of channels that are stored last."""
    channels = x.contiguous().view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(channels, len(x)).reshape(-1, len(x))


def exp(x: Tensor, out: Tensor | None = None) -> Tensor:
    """On a CPU, PyTorch's own `exp2` is up to four times as fast as the `exp` that it takes from MKL."""
    return torch.mul(x, 1 / math.log(2), out=out).exp2_() if x.is_cpu else torch.exp(x, out=out)


def upload(values: Any, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Host integers on the device, without waiting for the work queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype=dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def take(x: Tensor, rows: Tensor) -> Tensor:
    """Rows that may repeat. Each device has its own form whose backward pass adds those in a fixed order."""
    return x.index_select(0, rows) if x.is_cpu else x[rows]
