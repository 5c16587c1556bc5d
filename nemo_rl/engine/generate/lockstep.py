"""Replicas that share their experts must make the same passes, so before each they agree on it."""

from typing import NamedTuple

from nemo_rl.engine.parallel.collectives import HostGroup


class NextPasses(NamedTuple):
    rows: int = 0  # that decode
    passes: int = 0
    prefills: bool = False
    expects_more: bool = True  # whether requests may still come in this round


def agree(own: NextPasses, ranks: HostGroup | None) -> NextPasses:
    """What all do: passes of the most rows that any has, and only one if any prefills."""
    if ranks is None:
        return own
    every: list[NextPasses] = ranks.gather(own)
    rows, _, prefills, expects_more = map(max, zip(*every, strict=True))
    return NextPasses(rows, min((work.passes for work in every if work.passes), default=0), prefills, expects_more)
