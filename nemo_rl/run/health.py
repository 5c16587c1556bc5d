"""Whether training has diverged. A checkpoint of such weights would push out a good one."""

import math

from nemo_rl.algorithms.base import Algorithm
from nemo_rl.types.batch import Batch

_LARGEST_WEIGHT = 1e6  # those of published models stay below a few thousand
_TIMES_UNIFORM = 5  # the NLL, in multiples of a uniform guess's, that no working model has on rows that it just learned
_STEPS = 5  # that a mean loss is taken over


def has_diverged(algorithm: Algorithm) -> bool:
    """Runs the updated weights on a few of the latest episodes, since a step's own loss came before its update."""
    if not (episodes := algorithm.latest_episodes):
        return False
    batch, uniform = Batch.of(episodes), math.log(algorithm.pretrained.architecture.vocabulary)
    for policy in algorithm.policies.values():
        if not policy.largest_weight() < _LARGEST_WEIGHT:  # a norm can overflow to zero, and hide that in the output
            return True
        output = policy.score([batch])
        if not all(output[name].isfinite().all() for name in output.columns):
            return True
        if "logprobs" in output and batch.row_average(output["logprobs"]).max() < -_TIMES_UNIFORM * uniform:
            return True
    return False


def watch_loss(algorithm: Algorithm, loss: float) -> None:
    """Warn when the loss on the data is far above where it began. A loss on rollouts has no such meaning."""
    if algorithm.samples or not math.isfinite(loss):
        return
    state = algorithm.state
    state["latest_losses"] = latest = [*state.get("latest_losses", []), loss][-_STEPS:]
    first, mean = state.setdefault("first_loss", loss), sum(latest) / len(latest)
    if len(latest) > 1 and mean > 2 * abs(first) + 2:
        text = f"the loss has risen from {first:.3g} to {mean:.3g} by step {algorithm.trainer.global_step}"
        algorithm.warn("rising", f"{text}, so the run may have diverged. A new one with a lower optim.lr would tell.")
