"""The reward of the online workloads."""

import json
import os


def alternate(completion_ids: list[list[int]], stage: list[int], scored: list[bool]) -> list[float | None]:
    """1 and -1 in turn, so standardised already. It records the completions, for the floor and the peer."""
    if path := os.environ.get("BENCHMARK_REPLIES"):
        with open(path, "a") as file:
            file.write(json.dumps({"step": stage[0], "replies": completion_ids}) + "\n")
    return [(-1.0) ** number if wanted else None for number, wanted in enumerate(scored)]
