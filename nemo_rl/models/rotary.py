"""Rotary position embeddings, as transformers works them out from a config."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from nemo_rl.errors import UserError

FIELDS = frozenset({"max_position_embeddings", "rope_parameters", "rope_scaling", "rope_theta"})
_ORIGINAL = "original_max_position_embeddings"
_SCALINGS = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor", _ORIGINAL},  # changes nothing within the model's positions, and no row goes beyond them
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
    "yarn": {"factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"}
    | {"truncate", "finetuned"},
    "longrope": {"factor", _ORIGINAL, "attention_factor", "short_factor", "long_factor"},
}


@dataclass(frozen=True)
class Rotary:
    angles: tuple[float, ...]  # of each pair, for one position; they may cover only the start of a head
    scale: float  # of the sines and cosines
    positions: int

    @classmethod
    def of(cls, config: Any, head_size: int, partial: bool = False, layer_type: str | None = None) -> Self:
        rope, positions = config.rope_parameters, config.max_position_embeddings
        rope = rope[layer_type] if layer_type else rope
        if (kind := rope["rope_type"]) not in _SCALINGS:
            raise UserError(f"rope_type {kind!r} is not supported; these are: {', '.join(_SCALINGS)}")
        fraction = rope.get("partial_rotary_factor", 1)
        known = _SCALINGS[kind] | {"rope_type", "type", "rope_theta", _ORIGINAL}
        known |= {"mrope_section", "mrope_interleaved"}  # for text, all three of its positions are the same
        if unknown := set(rope) - known - ({"partial_rotary_factor"} if partial or fraction == 1 else set()):
            raise UserError(f"the rotary field {min(unknown)!r} is not understood")
        if kind == "default":
            size = int(head_size * fraction)
            pairs = torch.arange(0, size, 2, dtype=torch.float32, device="cpu")
            return cls(tuple((1.0 / rope["rope_theta"] ** (pairs / size)).tolist()), 1.0, positions)
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        angles, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        if kind == "longrope":  # a longer row would change the angles of all its tokens, the earlier ones too
            positions = min(positions, rope[_ORIGINAL])
        if kind == "yarn" and rope["factor"]:  # Qwen's configs state the positions before scaling
            positions = max(positions, int(rope["factor"] * rope[_ORIGINAL]))
        return cls(tuple(angles.tolist()), scale, positions)
