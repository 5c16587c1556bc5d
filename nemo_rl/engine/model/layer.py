"""One transformer layer, for training, scoring and decoding alike. Hidden states are [T, hidden]."""

from collections.abc import Callable, Collection
from typing import Any

from megatron.core.transformer import ModuleSpec, build_module
from megatron.core.transformer.transformer_layer import BaseTransformerLayer
from torch import Tensor, nn

from nemo_rl.engine import kernels
from nemo_rl.engine.model.attention import SelfAttention
from nemo_rl.engine.model.delta_net import GatedDeltaNet
from nemo_rl.engine.model.forward_context import ForwardContext
from nemo_rl.engine.model.mlp import MLP
from nemo_rl.engine.model.moe import MixtureOfExperts
from nemo_rl.engine.model.norm import Norm
from nemo_rl.engine.parallel.topology import Topology
from nemo_rl.models.architecture import Architecture


class Layer(nn.Module, BaseTransformerLayer):
    """Its `ModuleSpec` gives two blocks, a `mixer` that lets tokens see each other and an `mlp`, and their norms."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        mixer: ModuleSpec,
        mlp: ModuleSpec,
        norms: Collection[str],
        parallel_residual: bool,
        **_: Any,
    ) -> None:
        super().__init__()
        self.config, self.layer_number = config, layer_number  # Megatron reads them, and counts a stage's layers from 1
        self._parallel_residual = parallel_residual

        def norm(name: str) -> Norm | None:
            return Norm(config, config.hidden_size, config.layernorm_epsilon) if name in norms else None

        self.attention_norm = norm("attention_norm") or nn.Identity()
        self.mixer = build_module(mixer, config, layer_number - 1)
        self.attention_post_norm = norm("attention_post_norm")
        self.mlp_norm = norm("mlp_norm") or nn.Identity()
        self.mlp = build_module(mlp, config)
        self.mlp_post_norm = norm("mlp_post_norm")

    def forward(self, x: Tensor, context: ForwardContext, wanted: Tensor | None = None) -> Tensor:
        """`wanted` lists the only tokens whose result is needed. The others serve just as keys and values.

        Decoding overwrites `x`.
        """
        mixed = self.mixer(self.attention_norm(x), context)
        if wanted is not None:
            x, mixed = (kernels.on(x.device).take_rows(states, wanted) for states in (x, mixed))
        beside = self.mlp_norm(x) if self._parallel_residual else None
        x = _added(x, lambda to: self.mixer.projection(mixed, to, context.decoding), self.attention_post_norm)
        inputs = self.mlp_norm(x) if beside is None else beside
        return _added(x, lambda to: self.mlp(inputs, to, context), self.mlp_post_norm)


def _added(residual: Tensor, block: Callable[[Tensor | None], Tensor], norm: Norm | None) -> Tensor:
    """A block adds its output to the residual within its last matmul, unless a norm comes between."""
    return block(residual) if norm is None else residual + norm(block(None))


def layer_spec(a: Architecture, layer: int, experts_before: int, topology: Topology) -> ModuleSpec:
    """`layer` is counted in the whole model, and `experts_before` counts the stage's earlier layers of experts."""
    mixer = GatedDeltaNet if a.is_recurrent(layer) else SelfAttention
    blocks = {
        "mixer": ModuleSpec(mixer, params={"architecture": a, "ranks": topology.tensor}),
        "mlp": ModuleSpec(MixtureOfExperts, params={"architecture": a, "topology": topology, "number": experts_before})
        if a.has_experts(layer)
        else ModuleSpec(MLP, params={"architecture": a, "width": a.ffn}),
    }
    return ModuleSpec(Layer, params=blocks | {"norms": set(a.family.norms), "parallel_residual": a.parallel_residual})
