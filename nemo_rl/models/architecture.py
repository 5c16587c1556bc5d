"""A decoder's shape, and what its family calls things."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nemo_rl.errors import UserError
from nemo_rl.models.layout import Layout
from nemo_rl.models.rotary import Rotary


@dataclass(frozen=True)
class Family:
    """What one `model_type` calls things. A name with `{}` is that of each expert."""

    describe: Callable[[Any], "Architecture"]
    class_prefix: str  # of its classes in transformers
    fields: frozenset[str]  # config fields that `describe` reads, or that do not change the model
    fixed: Mapping[str, Any]  # config fields that may have this value only
    trunk: str  # prefix of every tensor but the output layer; files may leave it out
    modules: Mapping[str, str]
    layer: str
    norms: Mapping[str, str]
    linears: Mapping[str, tuple[str, ...]]
    buffers: tuple[str, ...]  # endings of stored tensors that follow from the config
    transposed: bool = False
    output: str = "lm_head"
    language: str = "ForCausalLM"
    tensors: Mapping[str, str] = field(default_factory=dict)  # a layer's other parameters
    other_trunks: tuple[str, ...] = ()  # that files may have. The first is that of transformers' own modules.
    carried: str = "(?!)"  # a pattern for the tensors of other parts, such as a vision tower, which pass to the export
    # The experts of a layer may be stored as one tensor: gate above up, or else transposed with the two interleaved.
    fused_experts: Literal["stacked", "interleaved"] | None = None
    multimodal: bool = False  # the fields are those of its `text_config`


@dataclass(frozen=True)
class Experts:
    """The mixture that some layers have for their MLP."""

    layers: frozenset[int]
    count: int
    per_token: int
    width: int
    normalized: bool = True  # whether a token's weights are made to sum to 1
    sigmoid: bool = False  # scores are sigmoids and not a softmax, and the choice adds a stored bias to them
    groups: int = 1
    kept_groups: int = 1  # the best, among which a token chooses
    scale: float = 1.0
    shared_width: int = 0  # of an MLP that every token goes through too
    shared_gate: bool = False
    bias: bool = False  # on the router and the experts
    clamped: tuple[float, float] | None = None  # gpt-oss's gate: the slope of its sigmoid, and its limit


@dataclass(frozen=True)
class DeltaNet:
    """The gated delta net that some layers have in the place of attention."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv: int  # the tokens that its convolution sees

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of its queries, keys and values."""
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.value_heads * self.value_size

    def state_bytes(self, itemsize: int) -> int:
        """What one row keeps in one layer while it is decoded."""
        return 4 * self.value_heads * self.key_size * self.value_size + itemsize * (self.conv - 1) * sum(self.channels)


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocabulary: int
    context: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    activation: str
    gated: bool
    rms_norm: bool
    norm_eps: float
    tied: bool
    rotary: Rotary | None  # None for learned positions
    qkv_bias: bool = False
    projection_bias: bool = False
    mlp_bias: bool = False
    parallel_residual: bool = False  # the MLP reads the layer's input, not the attention's result
    windows: tuple[int | None, ...] = ()  # for each layer, the keys that a query sees, its own among them
    rotaries: tuple[Rotary | None, ...] = ()  # for each layer, where they differ
    qk_norm: Literal["each head", "all heads"] | None = None
    norm_offset: bool = False  # a norm multiplies by one plus its weight
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # besides one over the root of the head size. It needs a norm on each head.
    output_gate: bool = False  # each head's query is followed by a gate for its output
    sinks: bool = False  # each head's softmax has a further, learned logit
    experts: Experts | None = None
    delta_net: DeltaNet | None = None

    @property
    def interleaved(self) -> bool:
        """Whether one matrix holds each head's query, key and value in turn."""
        return len(self.family.linears["qkv"]) == 1

    def has_experts(self, layer: int) -> bool:
        return bool(self.experts and layer in self.experts.layers)

    def is_recurrent(self, layer: int) -> bool:
        return bool(self.delta_net and layer in self.delta_net.layers)

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def rotary_of(self, layer: int) -> Rotary | None:
        return self.rotaries[layer] if self.rotaries else self.rotary

    def mlp_width(self, layer: int) -> int:
        """The units that a token goes through."""
        e = self.experts
        return e.per_token * e.width + e.shared_width if e and layer in e.layers else self.ffn

    def mixer_widths(self, layer: int) -> tuple[int, int]:
        """The outputs of the mixer's first matmul, and the inputs of its last."""
        if (d := self.delta_net) and layer in d.layers:
            return sum(d.channels) + d.channels[2] + 2 * d.value_heads, d.channels[2]
        return ((1 + self.output_gate) * self.heads + 2 * self.kv_heads) * self.head_size, self.heads * self.head_size

    def active_weights(self, layer: int) -> int:
        """Those that a token is multiplied by."""
        return self.hidden * (sum(self.mixer_widths(layer)) + (2 + self.gated) * self.mlp_width(layer))

    def attended_keys(self, layer: int, length: float) -> float:
        """The mean number that a query sees in a row of that length."""
        window = min(self.window(layer) or length, length)
        return 0 if self.is_recurrent(layer) or not length else window * (1 - window / length / 2)

    def fits(self, tensor: int) -> bool:
        """Ranks split the rows of each matrix evenly, even where that cuts through a head."""
        sizes = [self.heads if self.interleaved else self.kv_heads * self.head_size]
        sizes += [self.ffn] if not all(map(self.has_experts, range(self.layers))) else []
        sizes += [self.experts.width, self.experts.shared_width] if self.experts else []
        sizes += [self.delta_net.key_heads] if self.delta_net else []
        return tensor <= self.heads and not any(size % tensor for size in sizes)

    def check_layout(self, layout: Layout, owner: str = "the model") -> None:
        if not self.fits(layout.tensor):
            fits = ", ".join(str(n) for n in range(1, self.heads + 1) if self.fits(n))
            raise UserError(
                f"parallel.tensor={layout.tensor} cannot split {owner}'s {self.heads} attention heads and "
                f"{self.experts.width if self.experts else self.ffn} MLP units. Use one of {fits}."
            )
        if layout.chunks > self.layers:
            virtual = f" x parallel.virtual_pipeline={layout.virtual_pipeline}" * (layout.virtual_pipeline > 1)
            raise UserError(
                f"parallel.pipeline={layout.pipeline}{virtual} is more than {owner}'s {self.layers} layers. Lower it."
            )
        if self.experts and self.experts.count % layout.expert:
            raise UserError(f"parallel.expert={layout.expert} does not divide {owner}'s {self.experts.count} experts")

    def attended(self, rank: int, ranks: int) -> tuple[range, range]:
        """The query heads, and the key/value heads, that a tensor-parallel rank needs for its shard of the output."""
        group = self.heads // self.kv_heads
        first, end = self.heads * rank // ranks, -(-self.heads * (rank + 1) // ranks)
        keys = range(first // group, -(-end // group))
        return range(first, end) if len(keys) == 1 else range(keys.start * group, keys.stop * group), keys


def activation(name: str) -> str:
    known = {
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_fast": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
        "relu": "relu",
        "silu": "silu",
        "swish": "silu",
    }
    if name not in known:
        raise UserError(f"the activation {name!r} is not supported; these are: {', '.join(known)}")
    return known[name]
