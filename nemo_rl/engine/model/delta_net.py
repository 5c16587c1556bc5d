"""A layer's gated delta net, which mixes tokens through a state of fixed size. Tensor ranks divide its heads."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from nemo_rl.engine.model.forward_context import ForwardContext
from nemo_rl.engine.model.linear import ColumnLinear, RowLinear, new_parameter, used_in_part
from nemo_rl.engine.parallel.collectives import Group
from nemo_rl.models.architecture import Architecture


class GatedDeltaNet(nn.Module):
    """Like `SelfAttention`, it leaves `projection` to the layer."""

    def __init__(self, config: Any, layer: int, architecture: Architecture, ranks: Group) -> None:
        super().__init__()
        assert architecture.delta_net
        shape, hidden = architecture.delta_net, architecture.hidden
        self._layer, self._ranks, self._eps = layer, ranks, architecture.norm_eps
        self._heads, value_heads = shape.key_heads // ranks.size, shape.value_heads // ranks.size
        self._channels = [size // ranks.size for size in shape.channels]
        self._widths = [*self._channels, self._channels[2], value_heads, value_heads]
        self.inputs = ColumnLinear.of(config, hidden, sum(self._widths) * ranks.size, False)
        self.conv = new_parameter(sum(self._channels), shape.conv)
        self.log_rate, self.step_bias = new_parameter(value_heads), new_parameter(value_heads)
        self.output_norm = new_parameter(shape.value_size)
        self.projection = RowLinear.of(config, shape.channels[2], hidden, False)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.mixing.recur
        *qkv, gate, beta, step = self.inputs(x, context.decoding).split_with_sizes(self._widths, 1)
        g = -self.log_rate.float().exp() * softplus(step.float() + self.step_bias)
        gates = torch.stack([part.unflatten(1, (self._heads, -1)) for part in (g, beta.float().sigmoid())], 2)
        by_head = torch.cat([part.unflatten(1, (self._heads, -1)) for part in qkv], 2)
        conv = torch.cat([part.unflatten(0, (self._heads, -1)) for part in self.conv.split(self._channels)], 1)
        output = context.mixing.recur(self._layer, by_head, conv, gates)
        gain = self.output_norm if context.decoding else used_in_part(self.output_norm, self._ranks)
        return torch.rms_norm(output, gain.shape, gain, self._eps).flatten(1) * silu(gate)
