"""The race of `kernels.race` in two kernels, which read the logits once. It is run on logs, with the same noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.engine.kernels.race import BLOCK

_BLOCKS_TOGETHER = 16


def sample(logits: Tensor, temperature: float, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    (rows, size), blocks = logits.shape, triton.cdiv(logits.shape[1], BLOCK)
    about = logits.stride(0), 1 / temperature, size, blocks, BLOCK
    masses, logprobs, tokens = logits.new_empty(rows, blocks), logits.new_empty(rows), torch.empty_like(seeds)
    _block_masses[rows, triton.cdiv(blocks, _BLOCKS_TOGETHER)](logits, masses, *about, _BLOCKS_TOGETHER)
    _race[rows,](logits, masses, seeds, positions, tokens, logprobs, *about, triton.next_power_of_2(blocks))
    return tokens, logprobs


@triton.jit
def _block_masses(
    logits: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    size: tl.constexpr,
    blocks: tl.constexpr,
    width: tl.constexpr,
    together: tl.constexpr,
) -> None:
    """The log of the sum of e^logit over each block."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * together + tl.arange(0, together)
    tokens = block[:, None] * width + tl.arange(0, width)[None, :]
    z = tl.where(tokens < size, tl.load(logits + row * stride + tokens, tokens < size, 0.0) * scale, -1e30)
    peak = tl.max(z, 1)
    tl.store(out + row * blocks + block, peak + tl.log(tl.sum(tl.exp(z - peak[:, None]), 1)), block < blocks)


@triton.jit(do_not_specialize_on_alignment=["seeds", "positions"])
def _race(
    logits: tl.tensor,
    masses: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    size: tl.constexpr,
    blocks: tl.constexpr,
    width: tl.constexpr,
    padded_blocks: tl.constexpr,
) -> None:
    row, block, member = tl.program_id(0).to(tl.int64), tl.arange(0, padded_blocks), tl.arange(0, width)
    seed, position = tl.load(seeds + row), tl.load(positions + row)
    mass = tl.load(masses + row * blocks + block, block < blocks, -float("inf"))
    peak = tl.max(mass)
    first = _winner(mass - peak - _log_noise(seed, position, min(size, width) + block)) * width
    z = tl.load(logits + row * stride + first + member, first + member < size, -float("inf")) * scale - peak
    winner = _winner(z - _log_noise(seed, position, member))
    tl.store(tokens + row, first + winner)
    tl.store(logprobs + row, tl.sum(tl.where(member == winner, z, 0.0)) - tl.log(tl.sum(tl.exp(mass - peak))))


@triton.jit
def _winner(scores: tl.tensor) -> tl.tensor:
    """Logits that are not finite must still give a token that can be embedded. Their log-prob shows the fault."""
    return tl.argmax(tl.where(scores == scores, scores, -float("inf")), 0)


@triton.jit
def _log_noise(seed: tl.tensor, position: tl.tensor, contestants: tl.tensor) -> tl.tensor:
    x = ((position << 20) + contestants).to(tl.uint64) * 0x9E3779B97F4A7C15 + seed.to(tl.uint64, bitcast=True)
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return tl.log(-tl.log(((x >> 41).to(tl.float32) + 0.5) * 2.0**-23))
