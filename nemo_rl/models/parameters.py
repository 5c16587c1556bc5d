"""What each pipeline stage of a policy holds: its layers, and its parameters, trained or not."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from nemo_rl.errors import UserError
from nemo_rl.models.layout import Layout
from nemo_rl.models.pretrained import HEADS_FILE, UNSTEERED
from nemo_rl.models.spec import Head, ModelSpec
from nemo_rl.models.table import LAYERS, SCORE, adapters, stored_shapes, weights
from nemo_rl.models.weight import Weight

TARGET = "_target"
STATISTICS = "statistics"  # what scaled and tied heads normalize their inputs by


class Parameter(NamedTuple):
    weight: Weight
    trained: bool
    fp32: bool  # whatever the run's precision


def stage_layers(model_spec: ModelSpec, layout: Layout, stage: int) -> list[range]:
    """The layers of each of a stage's chunks. Chunks are dealt to the stages in turn."""
    return _cut(model_spec, layout.chunks)[stage :: layout.pipeline]


def _cut(model_spec: ModelSpec, stages: int) -> list[range]:
    """The last has fewer layers, by what its matmuls with the vocabulary cost."""
    a = model_spec.architecture
    layer = a.active_weights(a.layers - 1)
    widths = a.hidden * model_spec.language + sum(head.width or 0 for head in model_spec.heads if head.vocabulary)
    extra = widths * a.vocabulary / layer
    last = max(1, min(a.layers // stages, round((a.layers + extra) / stages - extra)))
    sizes = [
        (a.layers - last) // (stages - 1) + (stage < (a.layers - last) % (stages - 1)) for stage in range(stages - 1)
    ]
    return [range(*ends) for ends in pairwise([0, *accumulate(sizes), a.layers])]


def pipeline_depth(tokens: float, max_tokens: int, stages: int) -> int:
    """The micro-batches to cut a replica's `tokens` into, at least. More leave a pipeline less idle."""
    return 1 if stages == 1 else max(stages, min(4 * stages, int(3 * tokens / max_tokens)))


def head_weights(heads: Sequence[Head], hidden: int, vocabulary: int) -> dict[str, Weight]:
    table = {}
    for head in heads:
        if head.width is None:
            table[f"heads.{head.name}.output_weight"] = Weight(((SCORE, 1),), hidden)
            continue
        outputs, split = (vocabulary, 0) if head.vocabulary else (1, None)
        layers = {"hidden": (head.width, hidden, 0), "output": (outputs, head.width, split)}
        for name in [head.name, head.name + TARGET] if head.target else [head.name]:
            for layer, (rows, columns, axis) in layers.items():
                for kind in ("weight", "bias"):
                    table[f"heads.{name}.{layer}_{kind}"] = Weight(
                        ((f"heads.{name}.{layer}.{kind}", rows),),
                        columns if kind == "weight" else None,
                        axis,
                        padded=head.vocabulary and layer == "output",
                    )
            if head.tied:
                table[f"heads.{name}.direction_weight"] = Weight(((f"heads.{name}.direction.weight", hidden),), hidden)
    if any(head.scaled for head in heads):
        for name, size in (("hidden_scale", hidden), ("embedding_mean", hidden), ("embedding_scale", 1)):
            table[f"heads.{STATISTICS}.{name}"] = Weight(((f"heads.{STATISTICS}.{name}", size),))
    return table


def check_stored_heads(model_spec: ModelSpec) -> None:
    """Refuse a model whose heads would be dropped unseen."""
    pretrained, a = model_spec.pretrained, model_spec.pretrained.architecture
    if not pretrained.heads.shapes:
        return
    try:
        pretrained.heads.expect(
            stored_shapes(head_weights(model_spec.heads, a.hidden, a.vocabulary)), pretrained.label, [UNSTEERED]
        )
    except UserError as error:
        raise UserError(
            f"{error}: its heads are not this algorithm's. To go on without them, "
            f"use a copy of the folder that has no {HEADS_FILE}."
        ) from None


def is_head_state(name: str) -> bool:
    """Whether it is a target head's tensor or a statistic. Those have no gradient, are fp32, and are checkpointed."""
    return followed(name) != name or name.startswith(f"heads.{STATISTICS}.")


def followed(name: str) -> str:
    """The name of the tensor that a target's tensor follows; any other name as it is."""
    return name.replace(f"{TARGET}.", ".")


def whole_table(model_spec: ModelSpec) -> dict[str, Weight]:
    a, model = model_spec.architecture, model_spec.model
    table = weights(a, model_spec.language) | head_weights(model_spec.heads, a.hidden, a.vocabulary)
    return table | (
        adapters(a, model.lora.rank, model.frozen_layers(a.layers), model.lora.targets) if model.lora.rank else {}
    )


def parameters(model_spec: ModelSpec, table: Mapping[str, Weight], layout: Layout, stage: int) -> dict[str, Parameter]:
    """Those of the spec's `whole_table` that a stage has."""
    a, model, first, last = model_spec.architecture, model_spec.model, stage == 0, stage == layout.pipeline - 1
    span = {layer for chunk in stage_layers(model_spec, layout, stage) for layer in chunk}
    frozen, partly = model.frozen_layers(a.layers), model.num_layers_unfrozen is not None
    found = {}
    for name, weight in table.items():
        here, trained = last, not is_head_state(name)
        if name.startswith(LAYERS):
            layer = int(name.split(".")[2])
            here, trained = layer in span, layer >= frozen and not weight.constant
            trained &= model_spec.trains_router or ".router." not in name
        elif name.startswith("embedding."):
            here, trained = first, not partly
        elif name.startswith("output_layer.") and a.tied:
            here, trained = last and not first, not partly
        if model.lora.rank and not (name.startswith("heads.") or ".lora_" in name):
            trained = False
        if here:
            found[name] = Parameter(weight, trained and model_spec.trained, is_head_state(name) or weight.constant)
    return found
