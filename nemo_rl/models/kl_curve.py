"""How far steering moves an ILQL policy from its language model. Checkpoints and exports hold the measurement."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nemo_rl.errors import UserError

BETAS = tuple(2.0**power for power in range(-1, 10))  # at which the KL is measured

# The default budget, in nats a token. A reward says less about each token of a long row, and a row's KL is the sum
# over its tokens, so beyond a short row's length the budget falls with the square root of the length.
_BUDGET, _SHORT_ROW_TOKENS = 0.15, 64
_ROUNDING = 1e-6  # a KL that fp32 cannot tell from zero


@dataclass(frozen=True)
class KLCurve:
    kl: Sequence[float] = ()  # in nats a token, at each of `BETAS`. Empty if it was never measured.
    row_tokens: float = 1.0  # the trained tokens of a mean row

    def strength(self, beta: float | Literal["auto"], budget: float | None) -> float:
        """The number that the settings `algorithm.beta` and `algorithm.kl_budget` stand for."""
        if beta != "auto":
            return beta
        if not self.kl:
            raise UserError("algorithm.beta=auto needs a measurement that this model lacks. Give a number for it.")
        if max(self.kl) < _ROUNDING:  # the heads have learned nothing
            return 0.0
        log_betas, log_kl = self._logarithms()
        budget = budget or _BUDGET * min(1, _SHORT_ROW_TOKENS / self.row_tokens) ** 0.5
        return float(f"{np.exp(np.interp(np.log(budget), log_kl, log_betas)):.3g}")

    def spent(self, beta: float) -> float:
        """The KL at a strength between 0 and the last of `BETAS`."""
        return float(np.exp(np.interp(np.log(beta), *self._logarithms()))) if beta else 0.0

    def _logarithms(self) -> tuple[np.ndarray, np.ndarray]:
        """Below the first measurement, the KL goes with the square of beta."""
        kl = np.maximum.accumulate(np.maximum(self.kl, _ROUNDING**2))
        return np.log([BETAS[0] * 1e-4, *BETAS]), np.log([kl[0] * 1e-8, *kl])
