"""Choosing the settings that trade speed for memory, where the user has left them open."""

from bisect import bisect_left
from dataclasses import replace

from nemo_rl.models.spec import MemoryChoice
from nemo_rl.planning.memory import Estimate

_HALVINGS = 2  # of a micro-batch, which cost less speed than recomputing does. As many again come last of all.


def fitted(job: Estimate) -> Estimate:
    """With the fastest choice that leaves headroom, or else with the leanest."""
    spec, fastest = job.algorithm.model_spec(), replace(job, chosen=None).choice
    budgets = [fastest.max_tokens >> n for n in range(1 if job.budget else 2 * _HALVINGS + 1)]
    may_offload = spec.model.offload_reference == "auto" and spec.reference and job.machine.kind != "cpu"
    offload = may_offload or fastest.offload_reference
    layers = max(len(job.layers(spec, stage)) for stage in range(job.layout.pipeline))
    counts = range(layers + 1) if spec.model.recompute == "auto" else [fastest.recomputed_layers]

    def first_to_fit(recomputed: int, offload: bool, halvings: int = _HALVINGS) -> Estimate | None:
        options = (replace(job, chosen=MemoryChoice(tokens, recomputed, offload)) for tokens in budgets[: halvings + 1])
        return next((option for option in options if option.has_headroom), None)

    if found := first_to_fit(counts[0], fastest.offload_reference):
        return found
    fewest = bisect_left(counts, True, hi=len(counts) - 1, key=lambda count: bool(first_to_fit(count, offload)))
    leanest = replace(job, chosen=MemoryChoice(budgets[-1], counts[-1], offload))
    return first_to_fit(counts[fewest], offload, 2 * _HALVINGS) or leanest
