"""Sampling one token for each row, with a temperature, top-k and top-p."""

from torch import Tensor

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.interface import sorted_top_p_threshold
from nemo_rl.engine.kernels.race import race, unnormalized_probabilities
from nemo_rl.types.sampler import Sampling


def draw(logits: Tensor, seeds: Tensor, positions: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens [B] and their log-probs after top-k and top-p. Overwrites `logits`; never waits for the device."""
    size = logits.shape[1]
    if sampling.temperature == 0:
        return logits.argmax(1), -unnormalized_probabilities(logits, 1).sum(1).log()
    if sampling.top_p == 1 and (sampling.top_k or size) >= size:
        return kernels.on(logits.device).sample(logits, sampling.temperature, seeds, positions)
    mass = unnormalized_probabilities(logits, sampling.temperature)
    return race(mass.masked_fill_(mass < _threshold(mass, sampling), 0), seeds, positions)


def _threshold(mass: Tensor, sampling: Sampling) -> Tensor:
    """The least mass that top-k, and then top-p over what is left, keep. [B, 1]."""
    if not sampling.top_k or sampling.top_k >= mass.shape[1]:
        return kernels.on(mass.device).top_p_threshold(mass, sampling.top_p)
    best = mass.topk(sampling.top_k).values
    return best[:, -1:] if sampling.top_p == 1 else sorted_top_p_threshold(best, sampling.top_p)
