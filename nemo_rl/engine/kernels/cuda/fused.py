"""The back end for GPUs from Ampere on, with our Triton kernels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
from packaging.version import Version
from torch import Tensor

from nemo_rl import console
from nemo_rl.engine.kernels.activations import ACTIVATIONS, Activation
from nemo_rl.engine.kernels.attention import Attend, DecodeStep
from nemo_rl.engine.kernels.cuda import CudaKernels, decode_attention, delta_step, pointwise
from nemo_rl.engine.kernels.cuda import logits as fused_logits
from nemo_rl.engine.kernels.cuda import sampling as fused_sampling
from nemo_rl.engine.kernels.cuda import top_p as fused_top_p
from nemo_rl.engine.kernels.cuda.graphs import GraphRecorder
from nemo_rl.engine.kernels.delta_rule import Recur
from nemo_rl.engine.kernels.interface import Recorder

_SILU = ACTIVATIONS["silu"]


class TritonKernels(CudaKernels):
    def glu(self, x: Tensor, activation: Activation) -> Tensor:
        return pointwise.swiglu(x) if activation is _SILU else super().glu(x, activation)

    def glu_backward(self, grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return pointwise.swiglu_backward(grad, x) if activation is _SILU else super().glu_backward(grad, x, activation)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return pointwise.RoPE.apply(x, cos, sin)

    def head_norms_and_rope(
        self, x: Tensor, gains: Sequence[Tensor], queries: int, eps: float, cos: Tensor, sin: Tensor
    ) -> Tensor:
        return pointwise.NormedRoPE.apply(x, *gains, queries, eps, cos, sin)

    def decode_attention(self, step: DecodeStep) -> Attend:
        return lambda layer, *qkv: decode_attention.attend(step, layer, *qkv)

    @cached_property
    def _has_fla_backward(self) -> bool:
        """Before 3.7.1 Triton compiles it wrongly for Hopper, and fla-core refuses to run it."""
        if self._generation != 9 or Version(triton.__version__) >= Version("3.7.1"):
            return True
        console.say(
            f"warning: with Triton {triton.__version__} on this GPU, delta nets train in plain PyTorch, which is slow. "
            "torch 2.12.1 and later bring a Triton that runs their kernels."
        )
        return False

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, gates: Tensor, lengths: Sequence[int], state: Tensor
    ) -> tuple[Tensor, Tensor]:
        # fla-core's kernels would round fp32.
        if query.dtype == torch.float32 or (torch.is_grad_enabled() and not self._has_fla_backward):
            return super().delta_rule(query, key, value, gates, lengths, state)
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        starts, (g, beta) = np.cumsum([0, *lengths]), gates.unbind(2)
        output, final = chunk_gated_delta_rule(
            *(
                x.contiguous()[None]
                for x in (query, key, value.flatten(1, 2), g.flatten(1), beta.flatten(1).to(key.dtype))
            ),
            initial_state=state.flatten(1, 2),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self.upload(starts),
            cu_seqlens_cpu=torch.from_numpy(starts),
        )
        return output.view(value.shape), final.view(state.shape)

    def decode_delta_net(self, step: DecodeStep, key_size: int) -> Recur:
        return lambda layer, x, conv, gates: delta_step.recur(step, layer, x, conv, gates, key_size)

    def graph_recorder(self) -> Recorder:
        """Only our attention kernel follows the KV cache to a new address, so only this back end has graphs."""
        return GraphRecorder().run_and_record

    def sample(self, logits: Tensor, temperature: float, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return fused_sampling.sample(logits, temperature, seeds, positions)

    def logit_statistics(
        self, logits: Tensor, bias: Tensor | None, scale: float, labels: Tensor, entropy: bool
    ) -> Tensor:
        return fused_logits.statistics(logits, bias, scale, labels)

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
        grad = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
        fused_logits.gradient(logits, bias, scale, labels, about, grad)
        return grad

    def top_p_threshold(self, mass: Tensor, top_p: float) -> Tensor:
        return fused_top_p.threshold(mass, top_p)
