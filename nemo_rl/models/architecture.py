"""A decoder's shape, and the table from its parameters to Hugging Face's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.rotary import Rotary
from nemo_rl.models.weight import Weight

SCORE = "score.weight"  # of a sequence classifier


@dataclass(frozen=True)
class Family:
    """What one `model_type` calls things."""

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
    head_norms: Mapping[str, str] = field(default_factory=dict)  # on each head's query and key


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

    @property
    def interleaved(self) -> bool:
        """Whether one matrix holds each head's query, key and value in turn."""
        return len(self.family.linears["qkv"]) == 1

    def fits(self, tensor: int) -> bool:
        """Ranks split the rows of each matrix evenly, even where that cuts through a head."""
        sizes = (self.heads if self.interleaved else self.kv_heads * self.head_size, self.ffn)
        return tensor <= self.heads and not any(size % tensor for size in sizes)

    def check_layout(self, tensor: int, pipeline: int, owner: str = "the model") -> None:
        if not self.fits(tensor):
            fits = ", ".join(str(n) for n in range(1, self.heads + 1) if self.fits(n))
            raise UserError(
                f"parallel.tensor={tensor} cannot split {owner}'s {self.heads} attention heads and {self.ffn} MLP "
                f"units. Use one of {fits}."
            )
        if pipeline > self.layers:
            raise UserError(f"parallel.pipeline={pipeline} is more than {owner}'s {self.layers} layers. Lower it.")

    def attended(self, rank: int, ranks: int) -> tuple[range, range]:
        """The query heads, and the key/value heads, that a tensor-parallel rank needs for its shard of the output."""
        group = self.heads // self.kv_heads
        first, end = self.heads * rank // ranks, -(-self.heads * (rank + 1) // ranks)
        keys = range(first // group, -(-end // group))
        return range(first, end) if len(keys) == 1 else range(keys.start * group, keys.stop * group), keys

    def weights(self, language: bool = True) -> dict[str, Weight]:
        """Every parameter of the model, by its name in the engine. Without `language`, it has no output layer."""
        name = {role: f"{self.family.trunk}{module}" for role, module in self.family.modules.items()}

        def vocabulary(module: str) -> Weight:
            return Weight(((f"{module}.weight", self.vocabulary),), self.hidden, split=0, padded=True)

        table = {
            "embedding.word_embeddings.weight": vocabulary(name["tokens"]),
            **self._norm("decoder.final_layernorm", name["norm"]),
        }
        if language:
            table["output_layer.weight"] = vocabulary(name["tokens"] if self.tied else self.family.output)
        if self.rotary is None:
            positions = ((f"{name['positions']}.weight", self.context),)
            table["embedding.position_embeddings.weight"] = Weight(positions, self.hidden)
        for layer in range(self.layers):
            for role, module in self.family.norms.items():
                table |= self._norm(f"decoder.layers.{layer}.{role}", self._in_layer(layer, module))
            for role, module in self.family.head_norms.items():
                stored = ((f"{self._in_layer(layer, module)}.weight", self.head_size),)
                table[f"decoder.layers.{layer}.{role}"] = Weight(stored)
            for ours, (parts, columns, split, bias) in self._linears(layer).items():
                table[f"{ours}.weight"] = Weight(_named(parts, "weight"), columns, split, self.family.transposed)
                if bias:
                    table[f"{ours}.bias"] = Weight(_named(parts, "bias"), split=0 if split == 0 else None)
        return table

    def adapters(self, rank: int, first_layer: int) -> dict[str, Weight]:
        """LoRA's matrices: a pair for each of Hugging Face's linears, as PEFT has them."""
        table = {}
        for layer in range(first_layer, self.layers):
            for ours, (parts, columns, split, _) in self._linears(layer).items():
                down = tuple({module: rank for module, _ in parts}.items())
                table[f"{ours}.lora_A"] = Weight(_named(down, "lora_A.weight"), columns, 1 if split else None)
                table[f"{ours}.lora_B"] = Weight(_named(parts, "lora_B.weight"), rank, None if split else 0)
        return table

    def _in_layer(self, layer: int, module: str) -> str:
        return f"{self.family.trunk}{self.family.layer}.{layer}.{module}"

    def _norm(self, ours: str, theirs: str) -> dict[str, Weight]:
        kinds = ["weight"] if self.rms_norm else ["weight", "bias"]
        return {f"{ours}.{kind}": Weight(((f"{theirs}.{kind}", self.hidden),)) for kind in kinds}

    def _linears(self, layer: int) -> dict[str, tuple[tuple[tuple[str, int], ...], int, int, bool]]:
        """For each linear of a layer: its parts, its input size, the axis that is split, and if it has a bias."""
        query, key = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes = {
            "qkv": ((3 * query,) if self.interleaved else (query, key, key), self.hidden, 0, self.qkv_bias),
            "projection": ((self.hidden,), query, 1, self.projection_bias),
            "up": ((self.ffn,) * (1 + self.gated), self.hidden, 0, self.mlp_bias),
            "down": ((self.hidden,), self.ffn, 1, self.mlp_bias),
        }
        linears = {}
        for role, (rows, columns, split, bias) in shapes.items():
            modules = [self._in_layer(layer, module) for module in self.family.linears[role]]
            parts = tuple(zip(modules, rows, strict=True))
            linears[f"decoder.layers.{layer}.{role}"] = (parts, columns, split, bias)
        return linears


def _named(parts: tuple[tuple[str, int], ...], kind: str) -> tuple[tuple[str, int], ...]:
    return tuple((f"{module}.{kind}", rows) for module, rows in parts)


def stored_shapes(table: Mapping[str, Weight]) -> dict[str, tuple[int, ...]]:
    return {name: shape for weight in table.values() for name, shape in weight.shapes().items()}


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
