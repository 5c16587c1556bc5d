"""fp32 matmuls through oneDNN. PyTorch's own BLAS is slower on few rows, and with AMD's AVX-512 on any number."""

import os

import torch
from torch import Tensor
from torch.nn.functional import pad

_ENABLED = torch.backends.mkldnn.is_available() and os.environ.get("NEMO_RL_ONEDNN") != "0"
_PART = 1 << 21  # elements of a result that are made before they are added up
_LEAST_WEIGHTS = 1 << 17  # with fewer, preparing a kernel for each new shape costs more than it saves

# oneDNN and PyTorch's wrapper of it each keep 1,024 kernels of half a MiB, and every micro-batch has new shapes.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY") if _ENABLED else ():
    os.environ.setdefault(_cache, "64")


def suits(weight: Tensor) -> bool:
    return _ENABLED and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if len(x) <= 64 and (spare := -len(x) % 16) < 8 and bias is None and weight.is_contiguous():
        # It copies the second operand into blocks of 16 rows, which for the weights would cost more than the matmul.
        return _linear(weight, pad(x, (0, 0, 0, spare))).T[: len(x)].contiguous()
    return _linear(x, weight, bias)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """For shapes that recur often enough to be worth a kernel of their own."""
    return _linear(left, right.T) if _ENABLED else left @ right


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    rows = max(1, _PART // total.shape[1])
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part.add_(matmul(factor.contiguous(), right))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
