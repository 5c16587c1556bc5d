"""The kernels in plain PyTorch, which run on any device. A back end overrides those that it has a better form of.

Shapes: T tokens; N states; B rows being decoded; V tokens of the vocabulary, or of a tile of it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nemo_rl.engine.kernels import delta_rule, sdpa
from nemo_rl.engine.kernels.activations import Activation
from nemo_rl.engine.kernels.attention import Attend, DecodeStep, PackedAttention, Segment
from nemo_rl.engine.kernels.delta_rule import Recur
from nemo_rl.engine.kernels.race import race, unnormalized_probabilities
from nemo_rl.models import budgets

type Replay = Callable[[], None]
type Recorder = Callable[[Callable[[], None]], Replay]
"""Runs a function once, and returns one that runs the same kernels again on the same memory."""

# Their results are kept when a layer is recomputed, as their cost grows with the square of a row's length.
ATTENTION_OPERATORS = [
    getattr(torch.ops.aten, name).default
    for name in (
        "_flash_attention_forward",
        *(
            f"_scaled_dot_product_{kind}"
            for kind in ("cudnn_attention", "flash_attention", "efficient_attention", "flash_attention_for_cpu")
        ),
    )
]


class Kernels:
    decode_burst = 8  # decoding steps that are queued together, before the host looks for finished rows
    queued_bursts = 2  # so that the device runs one while the host reads the one before and prepares the next
    overlaps_all_reduce = True  # whether Megatron's tensor-parallel linears can hide it behind their matmuls
    has_fused_adam = False  # in PyTorch
    logit_tile: tuple[int, int] | None = None  # the most states and tokens whose logits are made together

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.kept_logit_bytes = budgets.KEPT_BYTES[device.type]

    def has_extension(self, name: str) -> bool:
        """Whether a compiled extension of Apex or Transformer Engine can be used."""
        return False

    # Memory

    def upload(self, values: Any, dtype: type = np.int64) -> Tensor:
        """Host integers on the device, if possible without waiting for the work that is queued there."""
        return torch.from_numpy(np.ascontiguousarray(values, dtype=dtype)).to(self.device)

    def download(self, x: Tensor) -> Callable[[], Tensor]:
        """Starts to copy `x` to the host. The function waits for the copy, and if possible for no later work."""
        return x.cpu

    def offloaded(self, x: Tensor) -> Tensor:
        """A copy in host memory."""
        return x.to("cpu", copy=True)

    def kv_cache_bytes(self, working: int) -> int:
        """How much new memory the KV cache may take by default, if decoding needs `working` bytes besides."""
        return budgets.HOST_CACHE_BYTES

    def take_peak_bytes(self) -> int:
        """The most memory that this rank has held since the last call, or 0 if the device does not tell."""
        return 0

    def graph_recorder(self) -> Recorder | None:
        return None

    # Matmuls, which have no gradient, and their relatives

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight, bias)

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """`total += linear(x, weight)`, in one kernel."""
        return total.addmm_(x, weight.T)

    def linear_plus(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return torch.addmm(residual, x, weight.T)

    def linear_fp32(self, x: Tensor, weight: Tensor) -> Tensor:
        """With an fp32 result. Rounded to bf16, a logit near 100 would be off by up to 0.25."""
        return self.linear(x.float(), weight.float())

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total += left @ right`, where `total` is fp32, with no temporary of its size."""
        total.addmm_(left.float(), right.float())

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Rows may repeat. The backward pass adds their gradients in a fixed order."""
        return x[rows]

    def add_rows(self, total: Tensor, rows: Tensor, values: Tensor) -> None:
        """`total[rows] += values`. Rows may repeat, and are added in a fixed order."""
        total.index_put_((rows,), values, accumulate=True)

    def squared_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(list(tensors))).square().sum()

    # The other parts of a layer

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.rms_norm(x, weight.shape, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return torch.layer_norm(x, weight.shape, weight, bias, eps)

    def glu(self, x: Tensor, activation: Activation) -> Tensor:
        """The activation of the first half of each row, times the second half. It has no gradient."""
        gate, inner = x.chunk(2, 1)
        return activation.function(gate).mul_(inner)

    def glu_backward(self, grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
        result = x.new_empty(x.shape)
        (gate, inner), (for_gate, for_inner) = x.chunk(2, 1), result.chunk(2, 1)
        activation.backward(grad * inner, gate, grad_input=for_gate)
        torch.mul(activation.function(gate), grad, out=for_inner)
        return result

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is [T, heads, head size]. `cos` and `sin` are [T, 1, head size], the first half of the sines negated."""
        return torch.addcmul(x * cos, x.roll(x.shape[2] // 2, 2), sin)

    def head_norms(self, x: Tensor, gains: Sequence[Tensor], queries: int, eps: float) -> Tensor:
        """RMSNorm of each head of [T, heads, head size]. The first `queries` heads take the first gain."""
        each = torch.cat([gains[0].expand(queries, -1), gains[1].expand(x.shape[1] - queries, -1)])
        return (torch.rms_norm(x, x.shape[2:], None, eps) * each).to(x.dtype)

    def head_norms_and_rope(
        self, x: Tensor, gains: Sequence[Tensor], queries: int, eps: float, cos: Tensor, sin: Tensor
    ) -> Tensor:
        return self.rope(self.head_norms(x, gains, queries, eps), cos, sin)

    def attention(
        self, segments: Sequence[Segment], window: int | None, flash: bool, sinks: bool = False
    ) -> PackedAttention:
        return sdpa.BucketedAttention(segments, window, self.upload)

    def decode_attention(self, step: DecodeStep) -> Attend:
        """Attention for one new token of each row, which also stores its keys and values."""
        return sdpa.decode_attention(step)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, gates: Tensor, lengths: Sequence[int], state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `delta_rule.packed` describes it."""
        return delta_rule.packed(query, key, value, gates, lengths, state, self.upload)

    def decode_delta_net(self, step: DecodeStep, key_size: int) -> Recur:
        return delta_rule.decode(step)

    def grouped_linear(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Each run of rows, up to its end, through its own matrix of [groups, outputs, inputs]. It has a gradient.

        The result for rows after the last end is undefined.
        """
        if len(x) and has_grouped_mm(x.dtype, *weights.shape[1:]):
            return functional.grouped_mm(x.contiguous(), weights.mT, offs=ends)
        *runs, rest = x.tensor_split(ends.tolist())
        outputs = [functional.linear(run, weight) for run, weight in zip(runs, weights.unbind(), strict=True)]
        return torch.cat([*outputs, rest.new_zeros(len(rest), weights.shape[1])])

    def can_record_experts(self, dtype: torch.dtype, *widths: int) -> bool:
        """Whether `grouped_linear` never waits for the device, so that a graph can hold it."""
        return False

    # Logits

    def logit_statistics(
        self, logits: Tensor, bias: Tensor | None, scale: float, labels: Tensor, entropy: bool
    ) -> Tensor:
        """[4, N], for z = scale (logits + bias) and d = z - peak: the peak, sum e^d, sum d e^d, and z at the label.

        The third may be left at zero unless `entropy` is wanted. The last is zero where the label is not in the tile.
        """
        z = logits if bias is None else logits + bias
        z = z if scale == 1 else z * scale
        columns, inside = clamped_columns(labels, z.shape[1])
        picked = torch.where(inside, z.gather(1, columns), 0)[:, 0]
        peak = z.amax(1)
        z = z - peak[:, None] if z is logits else z.sub_(peak[:, None])
        mass = z.exp() if entropy else z.exp_()
        moment = z.mul_(mass).sum(1) if entropy else torch.zeros_like(peak)
        return torch.stack([peak, mass.sum(1), moment, picked])

    def logit_gradient(
        self,
        logits: Tensor,
        bias: Tensor | None,
        scale: float,
        labels: Tensor,
        about: Tensor,
        entropy: bool,
        dtype: Any,
    ) -> Tensor:
        """The gradient of `logits`, which it overwrites.

        `about` is [N, 5]: the log-normalizer and the mean of z; then the gradients of z at the label, of the
        log-normalizer and of the entropy.
        """
        normalizer, mean, for_label, for_normalizer, for_entropy = about.split(1, 1)
        z = logits if bias is None else logits.add_(bias)
        z = z if scale == 1 else z.mul_(scale)
        factor = scale * for_normalizer
        factor = (z - mean).mul_(-scale * for_entropy).add_(factor) if entropy else factor
        grad = z.sub_(normalizer).exp_().mul_(factor)
        columns, inside = clamped_columns(labels, z.shape[1])
        return grad.scatter_add_(1, columns, torch.where(inside, for_label * scale, 0)).to(dtype)

    def sample(self, logits: Tensor, temperature: float, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens [B] from the whole softmax, and their log-probs. It may overwrite `logits`."""
        return race(unnormalized_probabilities(logits, temperature), seeds, positions)

    def top_p_threshold(self, mass: Tensor, top_p: float) -> Tensor:
        """[B, 1]: the least mass that top-p keeps. `mass` is [B, V], in proportion to probability and at most 1."""
        return sorted_top_p_threshold(mass.sort(descending=True).values, top_p)


def has_grouped_mm(dtype: torch.dtype, *widths: int) -> bool:
    """PyTorch has it for rows of a multiple of 16 bytes."""
    return not any(width * dtype.itemsize % 16 for width in widths)


def sorted_top_p_threshold(descending: Tensor, top_p: float) -> Tensor:
    sums = descending.cumsum(1)
    return descending.gather(1, (sums[:, :-1] < top_p * sums[:, -1:]).sum(1, keepdim=True))


def clamped_columns(tokens: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """A safe column for each token, and whether the token really is among the `width`. Both are [N, 1]."""
    columns = tokens.clamp(0, width - 1)
    return columns[:, None], (columns == tokens)[:, None]
