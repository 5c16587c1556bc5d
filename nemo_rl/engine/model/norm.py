"""LayerNorm and RMSNorm. Megatron's own refuse sequence parallelism without Apex or Transformer Engine."""

from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.engine import kernels


class Norm(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self._eps, self._rms = eps, config.normalization == "RMSNorm"
        self._offset = config.layernorm_zero_centered_gamma
        for name in ["weight"] if self._rms else ["weight", "bias"]:
            parameter: Any = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype, device="cpu"))
            parameter.sequence_parallel = config.sequence_parallel
            self.register_parameter(name, parameter)

    def forward(self, x: Tensor) -> Tensor:
        if self._offset:  # bf16 would round one plus the weight
            normed = torch.rms_norm(x, self.weight.shape, None, self._eps)
            return torch.addcmul(normed, normed, self.weight)
        if self._rms:
            return kernels.on(x.device).rms_norm(x, self.weight, self._eps)
        return kernels.on(x.device).layer_norm(x, self.weight, self.bias, self._eps)
