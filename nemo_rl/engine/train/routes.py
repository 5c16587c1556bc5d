"""What training does with a mixture's routes: replaying the sampler's, counting loads, and the balancing loss."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.engine.generate.route_log import route_key
from nemo_rl.engine.model.forward_context import Routing
from nemo_rl.engine.model.stage import Stage
from nemo_rl.engine.train.packing import Packed, Plan
from nemo_rl.types.episode import Episode


def fetch(
    stage: Stage, held: Mapping[int, np.ndarray], episodes: Sequence[Episode], plan: Plan
) -> dict[int, np.ndarray]:
    """The sampler's routes for those of this replica's episodes that have any, by their rows.

    Each comes straight from the rank that decoded it, and only for this stage's layers.
    """
    topology, ranks = stage.topology, stage.topology.copies
    keys = {
        row: route_key(x.tokens) for row, x in enumerate(episodes) if x.sampler_logprobs is not None and not x.skipped
    }
    if not (keys and stage.expert_layers and stage.architecture.experts):
        return {}
    holders = stage.kernels.upload([ranks.rank if key in held else -1 for key in keys.values()])
    dist.all_reduce(holders, dist.ReduceOp.MAX, ranks.group)
    holder = dict(zip(keys, holders.tolist(), strict=True))
    needs = [[row for rows in own for row in rows if holder.get(row, -1) >= 0] for own in plan]
    outgoing = [
        [row for row in needs[rank // topology.context.size] if holder[row] == ranks.rank] for rank in range(ranks.size)
    ]
    incoming = [[row for row in needs[topology.data.rank] if holder[row] == rank] for rank in range(ranks.size)]
    shape = len(stage.expert_layers), stage.architecture.experts.per_token
    flat = np.concatenate([np.empty((0, *shape), np.int16), *(held[keys[row]] for rows in outgoing for row in rows)])
    sizes = ([sum(episodes[row].packed_length for row in rows) for rows in side] for side in (outgoing, incoming))
    # As bytes, since NCCL has no 16-bit integers.
    received = (
        ranks.all_to_all(stage.kernels.upload(flat.view(np.uint8), np.uint8), *sizes).cpu().numpy().view(np.int16)
    )
    rows = [row for own in incoming for row in own]
    ends = np.cumsum([episodes[row].packed_length for row in rows], dtype=int)
    found = dict(zip(rows, np.split(received, ends), strict=False))
    # A prompt's tokens may be shared with an episode that has no routes. If they were replayed, that episode's result
    # would depend on whether the two are packed together.
    if any(holder.get(row, -1) < 0 for row, episode in enumerate(episodes) if not episode.skipped):
        for row, taken in found.items():
            taken[: len(episodes[row].prompt)] = -1
    return found


def routing_of(stage: Stage, packed: Packed, routes: Sequence[np.ndarray | None]) -> Routing:
    """For a micro-batch whose episodes have those `routes`. A filler has no episodes."""
    if not stage.expert_layers:
        return Routing()
    topology, upload, length = stage.topology, stage.kernels.upload, packed.sequence.length

    def own(values: np.ndarray) -> np.ndarray:
        values = values[topology.context.rank :: topology.context.size]
        return np.split(values, topology.tensor.size)[topology.tensor.rank] if topology.sequence_parallel else values

    counts = np.bincount(np.concatenate(packed.places), minlength=length) * bool(routes)
    known = [(places, x) for places, x in zip(packed.places, routes, strict=False) if x is not None]
    if not known:
        return Routing(upload(own(counts), np.float32))
    replayed = np.full((length, *known[0][1].shape[1:]), -1, np.int16)
    for places, taken in known:
        replayed[places] = taken
    return Routing(upload(own(counts), np.float32), upload(own(replayed), np.int16))


def totals(stage: Stage, routings: Sequence[Routing]) -> Tensor:
    """The routers' statistics, [layers, experts + 3], over all tokens of the update."""
    assert stage.architecture.experts
    topology = stage.topology
    sums = torch.zeros(len(stage.expert_layers), stage.architecture.experts.count + 3, device=topology.device)
    for routing in routings:
        if routing.statistics:
            numbers = stage.kernels.upload(list(routing.statistics))
            sums[numbers] += torch.stack(list(routing.statistics.values()))
    for ranks in [topology.copies, *[topology.tensor] * topology.sequence_parallel]:
        if ranks.size > 1 and len(sums):
            dist.all_reduce(sums, group=ranks.group)
    return sums


def _is_trained(stage: Stage) -> Tensor:
    """[layers]. Frozen layers are left out of all measures, as they may not run at all."""
    return stage.kernels.upload([layer >= stage.first_trained for layer in stage.expert_layers], np.float32)


def _trained_layers(stage: Stage) -> int:
    assert stage.architecture.experts
    return max(1, sum(layer >= stage.first_trained for layer in stage.architecture.experts.layers))


def balancing(stage: Stage, sums: Tensor) -> Tensor:
    """`Routing.balancing` for the Switch Transformer's loss (arXiv:2101.03961), averaged over layers.

    loss = experts * sum over experts of (the fraction of tokens that it got) * (its mean probability)
    """
    assert stage.architecture.experts
    loads = sums[:, :-3]
    tokens = (loads.sum(1, keepdim=True) / stage.architecture.experts.per_token).clamp(min=1)
    scale = stage.spec.model.balancing_weight * loads.shape[1] / _trained_layers(stage)
    return scale * _is_trained(stage)[:, None] * loads / tokens**2


def terms(stage: Stage, sums: Tensor) -> dict[str, Tensor]:
    """This rank's terms of the metrics."""
    if not (stage.topology.copies.first and stage.topology.tensor.first and len(sums)):
        return {}
    sums = sums * _is_trained(stage)[:, None]
    loads, (replayed, differing, loss), layers = sums[:, :-3], sums[:, -3:].sum(0), _trained_layers(stage)
    return {
        "experts/max_load": (loads.amax(1) / loads.mean(1).clamp(min=1e-9)).sum() / layers,
        "experts/unused": ((loads == 0).float().mean(1) * _is_trained(stage)).sum() / layers,
        "experts/replayed": replayed,
        "experts/route_mismatch": differing,
        "experts/balancing_loss": loss,
    }


def finished(metrics: dict[str, float]) -> dict[str, float]:
    """From the sums of all ranks' terms."""
    replayed, differing, loss = (
        metrics.pop(f"experts/{x}", 0) for x in ("replayed", "route_mismatch", "balancing_loss")
    )
    metrics |= {"experts/route_mismatch": differing / replayed} if replayed else {}
    return metrics | ({"experts/balancing_loss": loss, "loss": metrics["loss"] + loss} if loss else {})
