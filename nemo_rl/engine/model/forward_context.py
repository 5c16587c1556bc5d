"""What the layers need to know about the tokens of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from nemo_rl.engine.kernels.attention import Attend
from nemo_rl.engine.kernels.delta_rule import Recur


@dataclass(frozen=True)
class Mixing:
    """How its tokens see each other."""

    attend: Attend
    recur: Recur | None = None


@dataclass
class Routing:
    """For layers of experts, which are counted from 0 within the stage. T counts this rank's tokens."""

    token_counts: Tensor | None = None  # [T]: the episodes that have each token, and so 0 for padding
    replayed: Tensor | None = None  # [T, layers, experts a token]: the sampler's choices, or -1
    balancing: Tensor | None = None  # [layers, experts]: the balancing loss for each unit of a token's probability
    even: bool = False  # all expert ranks have T tokens, so that nothing need wait for the host
    # By layer, so that one which is recomputed does not count twice.
    taken: dict[int, Tensor] = field(default_factory=dict)  # in decoding: [T, experts a token]
    statistics: dict[int, Tensor] = field(default_factory=dict)  # with `token_counts`: see `Router`


@dataclass(frozen=True)
class ForwardContext:
    mixing: Mixing
    # For each layer, as `Kernels.rope` takes them, but only as wide as the part that is rotated.
    rope: Sequence[tuple[Tensor, Tensor] | None]
    routing: Routing
    decoding: bool
