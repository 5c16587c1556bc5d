"""Drawing one token for each row, from that row's own seed.

A draw is a race: the winner has the largest probability divided by its own exponential noise.
Rounding changes it only in a near tie, whereas it moves every boundary of a cumulative sum. The
race is run between blocks of tokens and then within the winner, so the noise needed is small. It
is a hash of the seed, the position and the contestant, so there is no generator state to keep.
"""

import torch
from torch import Tensor

BLOCK = 256  # tokens


def _signed(value: int) -> int:
    return value - (1 << 64)


def _noise(seeds: Tensor, positions: Tensor, width: int) -> Tensor:
    """[B, width] of exponential noise, by the SplitMix64 hash."""
    counters = (positions[:, None] << 20) + torch.arange(width, device=seeds.device)
    x = counters * _signed(0x9E3779B97F4A7C15) + seeds[:, None]
    x = (x ^ ((x >> 30) & ((1 << 34) - 1))) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ ((x >> 27) & ((1 << 37) - 1))) * _signed(0x94D049BB133111EB)
    return (((x >> 41) & ((1 << 23) - 1)) + 0.5).mul_(2.0**-23).log_().neg_()


def race(mass: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens [B] in proportion to `mass` [B, V], and the logs of their fractions of its sum."""
    size = mass.shape[1]
    whole = size // BLOCK * BLOCK
    blocks = torch.cat(
        [mass[:, :whole].unflatten(1, (whole // BLOCK, BLOCK)).sum(2), mass[:, whole:].sum(1, keepdim=True)], 1
    )
    width = min(size, BLOCK)
    within, between = _noise(seeds, positions, width + blocks.shape[1]).tensor_split([width], 1)
    first = (blocks / between).argmax(1, keepdim=True) * BLOCK
    members = first + torch.arange(width, device=mass.device)
    tokens = members.clamp(max=size - 1)
    candidates = mass.gather(1, tokens) * (members < size)
    winner = (candidates / within).argmax(1, keepdim=True)
    return tokens.gather(1, winner)[:, 0], (candidates.gather(1, winner)[:, 0] / blocks.sum(1)).log()


def unnormalized_probabilities(logits: Tensor, temperature: float) -> Tensor:
    """Overwrites `logits`. The largest of each row is 1."""
    below = logits.sub_(logits.amax(1, keepdim=True))
    return (below if temperature == 1 else below.div_(temperature)).exp_()
