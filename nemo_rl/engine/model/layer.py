"""One transformer layer, for training, scoring and decoding alike. Hidden states are [T, hidden]."""

from typing import Any

from megatron.core.transformer import ModuleSpec, build_module
from megatron.core.transformer.transformer_layer import BaseTransformerLayer
from torch import Tensor, nn

from nemo_rl.engine import kernels
from nemo_rl.engine.model.attention import ForwardContext, SelfAttention
from nemo_rl.engine.model.mlp import MLP
from nemo_rl.engine.model.norm import Norm
from nemo_rl.engine.parallel.collectives import Group
from nemo_rl.models.architecture import Architecture


class Layer(nn.Module, BaseTransformerLayer):
    """Its `ModuleSpec` gives the two blocks: a `mixer`, which lets tokens see each other, and an `mlp`."""

    def __init__(
        self, config: Any, layer_number: int, mixer: ModuleSpec, mlp: ModuleSpec, parallel_residual: bool, **_: Any
    ) -> None:
        super().__init__()
        self.config, self.layer_number = config, layer_number  # Megatron reads them, and counts a stage's layers from 1
        self._parallel_residual = parallel_residual
        self.attention_norm = Norm(config, config.hidden_size, config.layernorm_epsilon)
        self.mixer = build_module(mixer, config, layer_number - 1)
        self.mlp_norm = Norm(config, config.hidden_size, config.layernorm_epsilon)
        self.mlp = build_module(mlp, config)

    def forward(self, x: Tensor, context: ForwardContext, wanted: Tensor | None = None) -> Tensor:
        """`wanted` lists the only tokens whose result is needed. The others serve just as keys and values.

        Decoding overwrites `x`.
        """
        mixed = self.mixer(self.attention_norm(x), context)
        if wanted is not None:
            x, mixed = (kernels.on(x.device).take_rows(states, wanted) for states in (x, mixed))
        beside = self.mlp_norm(x) if self._parallel_residual else None
        x = self.mixer.projection(mixed, x, context.decoding)
        return self.mlp(self.mlp_norm(x) if beside is None else beside, x, context.decoding)


def layer_spec(architecture: Architecture, ranks: Group) -> ModuleSpec:
    blocks = {
        "mixer": ModuleSpec(SelfAttention, params={"architecture": architecture, "ranks": ranks}),
        "mlp": ModuleSpec(MLP, params={"architecture": architecture}),
    }
    return ModuleSpec(Layer, params=blocks | {"parallel_residual": architecture.parallel_residual})
