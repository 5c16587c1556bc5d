"""The gated delta rule (Yang et al. 2024, arXiv:2412.06464) in plain PyTorch. For each token and value head:

    S = e^g S;  S += k (beta (v - S^T k))^T;  o = S^T q,  where q and k have unit length, and q is scaled by 1 / sqrt(K)

Shapes: T tokens; N sequences; H key heads; R value heads to each; K and V, the sizes of a key and a value.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nemo_rl.engine.kernels.attention import DecodeStep

type Recur = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""A delta net's convolution and recurrence. It takes the layer's number on this stage; each key head's query, key and
values, [T, H, 2 K + R V]; the convolution's weights, [H, 2 K + R V, width]; and g and beta, [T, H, 2, R]. It gives
[T, H, R, V]."""

_CHUNK = 32
EPSILON = 1e-6


def split_channels(x: Tensor, key_size: int, per_head: int) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys [T, H, K], and values [T, H, R, V]."""
    query, key, value = x.split([key_size, key_size, x.shape[2] - 2 * key_size], 2)
    return query, key, value.unflatten(2, (per_head, -1))


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt()


def packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: Tensor,
    lengths: Sequence[int],
    state: Tensor,
    upload: Callable[..., Tensor],
) -> tuple[Tensor, Tensor]:
    """For sequences end to end, from their states [N, H, R, K, V]. Gives the outputs, and the states after them."""
    buckets, starts = defaultdict(list), np.cumsum(lengths) - lengths
    for number, length in enumerate(lengths):
        buckets[((length - 1) // _CHUNK).bit_length()].append(number)
    inputs = _unit(query.float()) * query.shape[2] ** -0.5, _unit(key.float()), value.float()
    outputs, states, places, done = [], [], np.empty(len(query), np.int64), 0
    for members in buckets.values():
        sizes = np.array(lengths)[members, None]
        within = np.arange(-(-sizes.max() // _CHUNK) * _CHUNK)
        index, real = starts[members, None] + np.minimum(within, sizes - 1), within < sizes
        rows = upload(index)
        # Padding has g and beta of zero, and so leaves the state as it is.
        own_gates = gates[rows] * upload(real, np.float32)[:, :, None, None, None]
        output, final = _chunked(*(x[rows] for x in inputs), own_gates, state[upload(members)])  # type: ignore[call-arg]
        places[index[real]], done = done + np.flatnonzero(real), done + real.size
        outputs.append(output.flatten(0, 1))
        states.append(final)
    order = np.argsort([number for members in buckets.values() for number in members])
    return torch.cat(outputs)[upload(places)].to(value.dtype), torch.cat(states)[upload(order)]


def _chunked(query: Tensor, key: Tensor, value: Tensor, gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """On [N, T, ...]. Within a chunk, the corrections to the values solve one triangular system."""

    def by_chunk(x: Tensor) -> Tensor:
        """From [N, T, H, R, D] to [chunks, N, H, R, chunk, D]."""
        return x.unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 4, 2, 5).contiguous()

    query, key, value = by_chunk(query[:, :, :, None]), by_chunk(key[:, :, :, None]), by_chunk(value)
    g, beta = by_chunk(gates.transpose(3, 4)).split(1, 5)
    decay = g.cumsum(4)
    between = (decay - decay.mT).tril().exp().tril()
    identity = torch.eye(_CHUNK, device=key.device)
    inverse = torch.linalg.solve_triangular(key @ key.mT * between * beta, identity, upper=False, unitriangular=True)
    inverse = inverse * beta.mT
    from_values, from_state = inverse @ value, (inverse * decay.exp().mT) @ key
    scores, last = query @ key.mT * between, decay[..., -1:, :]
    parts = from_values, from_state, scores, query * decay.exp(), (key * (last - decay).exp()).mT, last.exp()
    outputs = []
    for own_values, own_state, own_scores, queries, keys, kept in zip(*(x.unbind() for x in parts), strict=True):
        corrected = own_values - own_state @ state
        outputs.append(queries @ state + own_scores @ corrected)
        state = kept * state + keys @ corrected
    return torch.stack(outputs, 1).movedim(4, 2).flatten(1, 2), state


def decode(step: DecodeStep) -> Recur:
    """One token of each row, which also updates the row's two states in the cache."""

    def recur(layer: int, x: Tensor, conv: Tensor, gates: Tensor) -> Tensor:
        histories, states = step.cache[2 * layer : 2 * layer + 2]
        window = torch.cat([histories.index_select(0, step.slots), x[:, None]], 1)
        histories.index_copy_(0, step.slots, window[:, 1:])
        x = functional.silu((window.float() * conv.movedim(2, 0)).sum(1))
        query, key, value = split_channels(x, states.shape[3], gates.shape[3])
        query, key = _unit(query)[:, :, None, None] * query.shape[2] ** -0.5, _unit(key)[:, :, None, None]
        g, beta = gates[..., None, None].unbind(2)
        state = states.index_select(0, step.slots).mul_(g.exp())
        state.addcmul_(key.mT, beta * (value[:, :, :, None] - key @ state))
        states.index_copy_(0, step.slots, state)
        return (query @ state)[:, :, :, 0].to(window.dtype)

    return recur
