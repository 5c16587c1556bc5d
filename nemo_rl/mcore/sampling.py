"""Drawing one token for each row, from that row's own random stream.

A draw is a race: the winner has the largest probability divided by its own exponential noise.
Rounding changes it only in a near tie, whereas it moves every boundary of a cumulative sum. The
race is run between blocks of tokens and then within the winner, so the noise needed is small. It
is a hash of the stream, the position and the lane, so there is no generator state to keep.
"""

import numpy as np
import torch
from torch import Tensor

from nemo_rl.mcore.kernels import exp, takes_triton
from nemo_rl.policy import Sampling

_BLOCK = 256


def stream_keys(key: tuple[int, ...], count: int) -> np.ndarray:
    return np.random.default_rng(key).integers(-(2**63), 2**63, count)


def _signed(value: int) -> int:
    return value - (1 << 64)


def _noise(streams: Tensor, positions: Tensor, lanes: int) -> Tensor:
    """[B, lanes] of exponential noise, by the SplitMix64 hash."""
    counters = (positions[:, None] << 20) + torch.arange(lanes, device=streams.device)
    x = counters * _signed(0x9E3779B97F4A7C15) + streams[:, None]
    x = (x ^ ((x >> 30) & ((1 << 34) - 1))) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ ((x >> 27) & ((1 << 37) - 1))) * _signed(0x94D049BB133111EB)
    return (((x >> 41) & ((1 << 23) - 1)) + 0.5).mul_(2.0**-23).log_().neg_()


def draw(logits: Tensor, streams: Tensor, positions: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens [B] and their log-probs before top-k and top-p. Overwrites `logits`; never waits for the device."""
    size = logits.shape[1]
    mass = logits.sub_(logits.amax(1, keepdim=True))
    if sampling.temperature == 0:
        return mass.argmax(1), -exp(mass).sum(1).log()
    mass = exp(mass if sampling.temperature == 1 else mass.div_(sampling.temperature), out=mass)
    filtered = sampling.top_p < 1 or (sampling.top_k or size) < size
    total = None
    if filtered:
        total = mass.sum(1)
        mass.masked_fill_(mass < _threshold(mass, sampling), 0)
    whole = size // _BLOCK * _BLOCK
    blocks = torch.cat(
        [mass[:, :whole].unflatten(1, (whole // _BLOCK, _BLOCK)).sum(2), mass[:, whole:].sum(1, keepdim=True)], 1
    )
    width = min(size, _BLOCK)
    within, between = _noise(streams, positions, width + blocks.shape[1]).tensor_split([width], 1)
    first = (blocks / between).argmax(1, keepdim=True) * _BLOCK
    members = first + torch.arange(width, device=logits.device)
    tokens = members.clamp(max=size - 1)
    candidates = mass.gather(1, tokens) * (members < size)
    winner = (candidates / within).argmax(1, keepdim=True)
    total = blocks.sum(1) if total is None else total
    return tokens.gather(1, winner)[:, 0], (candidates.gather(1, winner)[:, 0] / total).log()


def _threshold(mass: Tensor, sampling: Sampling) -> Tensor:
    """The least mass that top-k, and then top-p over what is left, keep. [B, 1]."""
    if sampling.top_k and sampling.top_k < mass.shape[1]:
        best = mass.topk(sampling.top_k).values
    elif takes_triton(mass):
        from nemo_rl.mcore.fused.sampling import threshold

        return threshold(mass, sampling.top_p)
    else:
        best = _descending(mass)
    if sampling.top_p == 1:
        return best[:, -1:]
    sums = best.cumsum(1)
    return best.gather(1, (sums[:, :-1] < sampling.top_p * sums[:, -1:]).sum(1, keepdim=True))


def _descending(mass: Tensor) -> Tensor:
    if mass.device.type == "cpu":  # NumPy's sort is vectorised, and makes no indices
        return torch.from_numpy(np.sort(mass.numpy())).flip(1)
    return mass.sort(descending=True).values
