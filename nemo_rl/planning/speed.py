"""The time of a step, from its arithmetic, its traffic and its bubbles. Completions are taken at their full length.

The constants were fitted to runs on one H100. No run on several GPUs has checked the terms for traffic.
"""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.launch.devices import DEVICES, Device
from nemo_rl.models.spec import ModelSpec
from nemo_rl.planning.memory import Estimate

_MATMUL, _GROUPED_MATMUL = 0.66, 0.37  # the fractions of the rated FLOP/s that they reach
_MEMORY, _LINK = 0.85, 0.7  # the same for bandwidths
_ACTIVATION_PASSES, _LOGIT_BYTES, _OPTIMIZER_BYTES = 6, 20, 50  # what kernels other than matmuls read and write
_LATENCY = 20e-6  # seconds of a small collective


def device_of(job: Estimate) -> Device:
    """Any other device is taken for an A100, which still ranks layouts sensibly."""
    return job.machine.device or DEVICES["a100-80"]


def needed_flops(spec: ModelSpec, tokens: float, trained: float, length: float) -> tuple[float, float]:
    """Of a forward and a backward pass, with no recomputation: those of the matmuls, and those of attention."""
    a, frozen = spec.architecture, spec.model.frozen_layers(spec.architecture.layers)
    matmuls = (4 if spec.model.lora.rank else 6) * trained * a.hidden * a.vocabulary * spec.language
    attention = 0.0
    for layer in range(a.layers):
        matmuls += (2 if layer < frozen else 4 if spec.model.lora.rank else 6) * tokens * a.active_weights(layer)
        attention += (4 if layer < frozen else 12) * tokens * a.attended_keys(layer, length) * a.heads * a.head_size
    return matmuls, attention


def utilization(algorithm: Algorithm, metrics: Mapping[str, float], device: Device | None) -> dict[str, float]:
    """The needed arithmetic of a step's updates, over the time that they took. MFU needs the device's rated speed."""
    seconds = sum(metrics.get(f"time/{phase}", 0) for phase in ("forward", "backward", "optimizer"))
    if not seconds:
        return {}
    flops = sum(sum(needed_flops(spec, *algorithm.work)) for spec in algorithm.model_specs().values())
    rate = flops * algorithm.passes[0] / seconds / algorithm.run.ranks.size / 1e12
    mfu = {"train/mfu": rate / device.tflops} if device and algorithm.run.dtype.itemsize == 2 else {}
    return {"train/tflop_per_second": rate} | mfu


def step_seconds(job: Estimate) -> Counter[str]:
    """By phase."""
    seconds: Counter[str] = Counter()
    specs, (epochs, minibatches) = list(job.algorithm.model_specs().values()), job.algorithm.passes
    for spec in specs:
        one_pass, reduction = _training(job, spec)
        scored = spec.reference + (job.algorithm.samples and (epochs * minibatches > 1 or bool(spec.heads)))
        forward_passes = scored + bool(spec.model.balancing_weight) * epochs
        seconds.update({name: value * minibatches * (epochs + forward_passes / 3) for name, value in one_pass.items()})
        seconds.update({name: value * minibatches * epochs for name, value in reduction.items()})
    if job.completions_per_row:
        seconds["generation"] = decoding_seconds(job, specs[0])  # type: ignore[assignment]
    return seconds


def _bandwidth(job: Estimate, reach: int) -> float:
    """Among ranks that lie within `reach` of each other."""
    device = device_of(job)
    return _LINK * 1e9 * (device.link_gbps if reach <= job.machine.devices else device.network_gbps)


def _training(job: Estimate, spec: ModelSpec) -> tuple[dict[str, float], dict[str, float]]:
    """Of one update: its passes, and what comes after them."""
    a, layout, device, size = spec.architecture, job.layout, device_of(job), job.itemsize
    tokens, (row, trained) = job.update_tokens, job.row_tokens
    mean = job.lengths.prompt + trained / job.episodes_per_row
    length = (mean + max(mean, job.longest_episode)) / 2  # of the row that a token is in, on average
    peak, memory = 1e12 * device.tflops / (1 if size == 2 else 8), _MEMORY * 1e9 * device.memory_gbps
    matmuls, attention = needed_flops(spec, tokens, tokens * trained / row, length)
    repeated = 1 + min(1, job.choice.recomputed_layers * layout.pipeline / a.layers) / 3
    routed = len(a.experts.layers) * a.experts.per_token if a.experts else 0  # experts that a token goes through
    grouped = 18 * tokens * routed * a.hidden * a.experts.width if a.experts else 0
    elements = (
        sum(4 * a.hidden + 2 * a.mixer_widths(n)[0] + 3 * a.mlp_width(n) for n in range(a.layers)) + routed * a.hidden
    )
    moved = tokens * (size * _ACTIVATION_PASSES * elements * repeated + _LOGIT_BYTES * a.vocabulary * trained / row)
    heads = a.heads // layout.tensor
    uneven = math.ceil(heads / layout.context) * layout.context / heads
    rate = float(np.interp(math.log2(length), [10, 12, 14], device.attention))
    compute = repeated * (matmuls / _MATMUL + grouped * (1 / _GROUPED_MATMUL - 1 / _MATMUL)) + attention * uneven / rate
    compute = (compute / peak + moved / memory) / layout.model_ranks

    def collective_seconds(ranks: int, stride: int, widths: float) -> float:
        """Of so many elements for each token in the forward pass, and as many in the backward."""
        sent = (1 + repeated) * tokens * widths * size * (1 - 1 / ranks) / layout.pipeline
        return sent / _bandwidth(job, ranks * stride)

    mixed = sum(sum(a.mixer_widths(n)) for n in range(a.layers)) / layout.tensor
    traffic = collective_seconds(layout.tensor, 1, 4 * a.layers * a.hidden)
    traffic += collective_seconds(layout.expert, layout.tensor, 2 * routed * a.hidden)
    traffic += collective_seconds(layout.context, layout.tensor, mixed)
    if layout.pipeline > 1:
        traffic += 2 * layout.virtual_pipeline * tokens * a.hidden * size / layout.tensor / _bandwidth(job, job.ranks)
    bubble = (compute + traffic) * (layout.pipeline - 1) / (job.micro_batches * layout.virtual_pipeline)
    gradients = max(stage["gradients"] for stage in job.stages) / len(job.algorithm.model_specs())
    reduction = gradients * (1 - 1 / job.copies) / _bandwidth(job, job.copies * layout.tensor)
    if job.copies * layout.tensor > job.machine.devices:  # a ring uses the network links of all its ranks on a node
        reduction /= max(1, job.machine.devices // layout.tensor)
    hidden_by = 2 / 3 * compute / job.micro_batches  # the last backward pass
    after = (
        max(0, reduction - hidden_by) + reduction * size / 4 + gradients / 4 * _OPTIMIZER_BYTES / job.copies / memory
    )
    return {"compute": compute, "traffic": traffic, "bubble": bubble}, {"optimizer": after}


def decoding_seconds(job: Estimate, spec: ModelSpec) -> float:
    """Each pass reads the weights and every row's keys and values. Rows that do not fit in the cache wait."""
    a, layout, device = spec.architecture, job.layout, device_of(job)
    rows, new = math.ceil(job.rows * job.completions_per_row / job.copies), job.algorithm.generation.max_new_tokens
    stage, (token, state) = job.stages[0], job.cache_bytes(spec, 0)
    row_bytes = (job.lengths.prompt + new / 2) * token + state
    together = min(rows, max(1, (stage["cache"] + stage["gradients"]) / max(1, row_bytes)))
    in_flight = min(layout.pipeline, together) if layout.virtual_pipeline == 1 else 1
    passes, each = new * rows / together * in_flight, together / in_flight
    memory, peak = _MEMORY * 1e9 * device.memory_gbps, _MATMUL * 1e12 * device.tflops
    flops = 2 * (sum(map(a.active_weights, range(a.layers))) + a.hidden * a.vocabulary) / layout.model_ranks
    collectives = a.layers / layout.pipeline * (2 * (layout.tensor > 1) + 3 * (layout.expert > 1))
    one_pass = max(stage["weights"] / memory, each * flops / peak) + each * row_bytes / memory + collectives * _LATENCY
    prefill = rows / job.completions_per_row * job.lengths.prompt * flops / peak
    return prefill + passes * one_pass * layout.pipeline / in_flight
