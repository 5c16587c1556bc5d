"""The table from a model's parameters, by their names in the engine, to Hugging Face's tensors."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.weight import Weight

SCORE = "score.weight"  # of a sequence classifier
LAYERS = "decoder.layers."

type _Parts = tuple[tuple[str, int], ...]


class _Linear(NamedTuple):
    parts: _Parts  # modules, and their rows
    columns: int
    split: int
    bias: bool = False


def weights(a: Architecture, language: bool = True) -> dict[str, Weight]:
    """Every parameter of the model. Without `language`, it has no output layer."""
    name = {role: f"{a.family.trunk}{module}" for role, module in a.family.modules.items()}

    def vocabulary(module: str) -> Weight:
        return Weight(((f"{module}.weight", a.vocabulary),), a.hidden, split=0, padded=True)

    table = {
        "embedding.word_embeddings.weight": vocabulary(name["tokens"]),
        **_norm(a, "decoder.final_layernorm", name["norm"]),
    }
    if language:
        table["output_layer.weight"] = vocabulary(name["tokens"] if a.tied else a.family.output)
    if a.rotary is None:
        table["embedding.position_embeddings.weight"] = Weight(((f"{name['positions']}.weight", a.context),), a.hidden)
    for layer in range(a.layers):
        own = dict(_delta_net(a, layer) if a.is_recurrent(layer) else _attention(a, layer))
        own |= _experts(a, layer) if a.has_experts(layer) else ()
        for role, module in a.family.norms.items():
            own |= _norm(a, role, in_layer(a, layer, module))
        for role, (parts, columns, split, bias) in _linears(a, layer).items():
            own[f"{role}.weight"] = Weight(_named(parts, "weight"), columns, split, a.family.transposed)
            if bias:
                own[f"{role}.bias"] = Weight(_named(parts, "bias"), split=0 if split == 0 else None)
        table |= {f"{LAYERS}{layer}.{role}": weight for role, weight in own.items()}
    return table


def adapters(a: Architecture, rank: int, first_layer: int, targets: Collection[str] = ()) -> dict[str, Weight]:
    """LoRA's matrices: a pair for each of Hugging Face's linears, or for those named in `targets`, as PEFT has them."""
    table, known = {}, set[str]()
    for layer in range(a.layers):
        for role, (parts, columns, split, _) in _linears(a, layer).items():
            known.update(module.rpartition(".")[2] for module, _ in parts)
            parts = tuple(part for part in parts if not targets or part[0].rpartition(".")[2] in targets)  # noqa: PLW2901
            if parts and layer >= first_layer:
                down, ours = tuple({module: rank for module, _ in parts}.items()), f"{LAYERS}{layer}.{role}"
                table[f"{ours}.lora_A"] = Weight(_named(down, "lora_A.weight"), columns, 1 if split else None)
                table[f"{ours}.lora_B"] = Weight(_named(parts, "lora_B.weight"), rank, None if split else 0)
    if unknown := set(targets) - known:
        raise UserError(
            f"model.lora.targets has {min(unknown)}, and this model's linears are: {', '.join(sorted(known))}"
        )
    return table


def in_layer(a: Architecture, layer: int, module: str) -> str:
    return f"{a.family.trunk}{a.family.layer}.{layer}.{module}"


def stored_shapes(table: Mapping[str, Weight]) -> dict[str, tuple[int, ...]]:
    return {name: shape for weight in table.values() for name, shape in weight.shapes().items()}


def _norm(a: Architecture, ours: str, theirs: str) -> dict[str, Weight]:
    kinds = ["weight"] if a.rms_norm else ["weight", "bias"]
    return {f"{ours}.{kind}": Weight(((f"{theirs}.{kind}", a.hidden),)) for kind in kinds}


def _linears(a: Architecture, layer: int) -> dict[str, _Linear]:
    """All but those of routed experts."""

    def linear(role: str, rows: Sequence[int], columns: int, split: int, bias: bool = False) -> _Linear:
        modules = [in_layer(a, layer, module) for module in a.family.linears[role]]
        return _Linear(tuple(zip(modules, rows, strict=True)), columns, split, bias)

    query, key, found = a.heads * a.head_size, a.kv_heads * a.head_size, {}
    if (d := a.delta_net) and layer in d.layers:
        found["inputs"] = linear(
            "delta_inputs", (*d.channels, d.channels[2], d.value_heads, d.value_heads), a.hidden, 0
        )
        found["projection"] = linear("delta_projection", [a.hidden], d.channels[2], 1)
    else:
        rows = [3 * query] if a.interleaved else [query * (1 + a.output_gate), key, key]
        found["qkv"] = linear("qkv", rows, a.hidden, 0, a.qkv_bias)
        found["projection"] = linear("projection", [a.hidden], query, 1, a.projection_bias)
    prefix, width = ("shared.", a.experts.shared_width) if a.experts and a.has_experts(layer) else ("", a.ffn)
    if width:
        found[f"{prefix}up"] = linear(f"{prefix}up", [width] * (1 + a.gated), a.hidden, 0, a.mlp_bias)
        found[f"{prefix}down"] = linear(f"{prefix}down", [a.hidden], width, 1, a.mlp_bias)
    return found


def _parts(a: Architecture, layer: int, role: str, *rows: int) -> _Parts:
    return tuple((in_layer(a, layer, a.family.tensors[role]), count) for count in rows)


def _attention(a: Architecture, layer: int) -> Iterator[tuple[str, Weight]]:
    for role, heads in {"query_norm": a.heads, "key_norm": a.kv_heads}.items():
        if a.qk_norm == "each head":
            yield role, Weight(_parts(a, layer, role, a.head_size))
        elif a.qk_norm == "all heads":
            yield role, Weight(_parts(a, layer, role, heads * a.head_size), split=0)
    if a.sinks:
        yield "sinks", Weight(_parts(a, layer, "sinks", a.heads))


def _delta_net(a: Architecture, layer: int) -> Iterator[tuple[str, Weight]]:
    d = a.delta_net
    assert d
    yield "conv", Weight(_parts(a, layer, "conv", *d.channels), d.conv, split=0)
    yield "output_norm", Weight(_parts(a, layer, "output_norm", d.value_size))
    for role in ("log_rate", "step_bias"):
        yield role, Weight(_parts(a, layer, role, d.value_heads), split=0)


def _experts(a: Architecture, layer: int) -> Iterator[tuple[str, Weight]]:
    e = a.experts
    assert e
    yield "router.weight", Weight(_named(_parts(a, layer, "router", e.count), "weight"), a.hidden)
    if e.bias:
        yield "router.bias", Weight(_named(_parts(a, layer, "router", e.count), "bias"))
    if e.sigmoid:
        yield "router.correction", Weight(_parts(a, layer, "correction", e.count), constant=True)
    if e.shared_gate:
        yield "shared_gate", Weight(_parts(a, layer, "shared_gate", 1), a.hidden)
    for role, rows, columns, split in (("up", e.width, a.hidden, 0), ("down", a.hidden, e.width, 1)):
        modules = [in_layer(a, layer, module) for module in a.family.linears[f"experts.{role}"]]
        parts = tuple((module.format(expert), rows) for expert in range(e.count) for module in modules)
        yield f"experts.{role}_weight", Weight(_named(parts, "weight"), columns, split, by_expert=True)
        if e.bias:
            yield f"experts.{role}_bias", Weight(_named(parts, "bias"), split=None if split else 0, by_expert=True)


def _named(parts: _Parts, kind: str) -> _Parts:
    return tuple((f"{module}.{kind}", rows) for module, rows in parts)
