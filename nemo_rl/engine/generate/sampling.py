"""Drawing one token for each row, from that row's own seed.

A draw is a race: the winner has the largest probability divided by its own exponential noise.
Rounding changes it only in a near tie, whereas it moves every boundary of a cumulative sum. The
race is run between blocks of tokens and then within the winner, so the noise needed is small. It
is a hash of the seed, the position and the contestant, so there is no generator state to keep.
"""

import torch
from torch import Tensor

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.interface import sorted_top_p_threshold
from nemo_rl.types.sampler import Sampling

_BLOCK = 256


def _signed(value: int) -> int:
    return value - (1 << 64)


def _noise(seeds: Tensor, positions: Tensor, width: int) -> Tensor:
    """[B, width] of exponential noise, by the SplitMix64 hash."""
    counters = (positions[:, None] << 20) + torch.arange(width, device=seeds.device)
    x = counters * _signed(0x9E3779B97F4A7C15) + seeds[:, None]
    x = (x ^ ((x >> 30) & ((1 << 34) - 1))) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ ((x >> 27) & ((1 << 37) - 1))) * _signed(0x94D049BB133111EB)
    return (((x >> 41) & ((1 << 23) - 1)) + 0.5).mul_(2.0**-23).log_().neg_()


def draw(logits: Tensor, seeds: Tensor, positions: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens [B] and their log-probs before top-k and top-p. Overwrites `logits`; never waits for the device."""
    size = logits.shape[1]
    mass = logits.sub_(logits.amax(1, keepdim=True))
    if sampling.temperature == 0:
        return mass.argmax(1), -mass.exp().sum(1).log()
    mass = (mass if sampling.temperature == 1 else mass.div_(sampling.temperature)).exp_()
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
    within, between = _noise(seeds, positions, width + blocks.shape[1]).tensor_split([width], 1)
    first = (blocks / between).argmax(1, keepdim=True) * _BLOCK
    members = first + torch.arange(width, device=logits.device)
    tokens = members.clamp(max=size - 1)
    candidates = mass.gather(1, tokens) * (members < size)
    winner = (candidates / within).argmax(1, keepdim=True)
    total = blocks.sum(1) if total is None else total
    return tokens.gather(1, winner)[:, 0], (candidates.gather(1, winner)[:, 0] / total).log()


def _threshold(mass: Tensor, sampling: Sampling) -> Tensor:
    """The least mass that top-k, and then top-p over what is left, keep. [B, 1]."""
    if not sampling.top_k or sampling.top_k >= mass.shape[1]:
        return kernels.on(mass.device).top_p_threshold(mass, sampling.top_p)
    best = mass.topk(sampling.top_k).values
    return best[:, -1:] if sampling.top_p == 1 else sorted_top_p_threshold(best, sampling.top_p)
