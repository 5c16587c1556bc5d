"""python benchmarks/curves.py [PICTURE ...]: train each algorithm on random walks, and draw the manual's curves."""

import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from processes import HERE, OURS, environment
from workloads import read_rows

PICTURES = {
    "ilql": ["ilql", "sft"],
    "online": ["ppo", "grpo", "rloo", "rft"],
    "sft": ["sft"],
    "reward": ["reward"],
    "preferences": ["dpo", "ipo", "cpo", "simpo", "orpo", "kto"],
    "gkd": ["gkd"],
    "learning": ["ilql", "ppo", "dpo", "gkd"],
}
METRICS = {"reward": "eval/accuracy", "online": "rollout/reward"}


def curve(algorithm: str, metric: str, home: Path) -> list[tuple[int, float]]:
    run = home / algorithm
    if not run.exists():
        command = [*OURS, "train", f"algorithm={algorithm}", "task=randomwalks", "run.eval_every=5", f"run.dir={run}"]
        subprocess.run(command, env=environment(), check=True, capture_output=True)
    return [(row["step"], row[metric]) for row in read_rows(run / "metrics.jsonl") if metric in row]


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as home:
        for name in names or PICTURES:
            figure = Figure(figsize=(6.4, 2.8), layout="constrained")
            axes, metric = figure.subplots(), METRICS.get(name, "eval/optimality")
            for algorithm in PICTURES[name]:
                points = curve(algorithm, metric, Path(home))
                axes.plot(*zip(*points, strict=True), label=f"{algorithm}: {points[-1][1]:.2f}")
            axes.set(xlabel="Step", ylabel=metric, ylim=(0, 1.03), title="Random walks, seed 0")
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False, loc="lower right", ncols=2)
            figure.savefig(HERE.parent / f"docs/images/{name}.png", dpi=100)


if __name__ == "__main__":
    main(sys.argv[1:])
