"""python benchmarks/run.py cpu|blas|cuda [WORKLOAD ...]

Each workload runs in a process of its own, so that its peak memory is its own. A CPU run uses one thread.
`blas` is `cpu` without oneDNN, so with only the matrix kernels that the floor and the peer use.
"""

import contextlib
import io
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import decoding
import torch
import training
from shapes import build, spread

_PPO = {"minibatches": 2, "epochs": 4}
WORKLOADS = {
    "cpu": {
        "ilql": training.Workload("distilgpt2", "ILQL", [64] * 16),
        "ilql-ragged": training.Workload("distilgpt2", "ILQL", spread(8, 64, 16)),
        "ppo-top2": training.Workload("distilgpt2", "PPO", [16] * 32, 32, unfrozen=2, settings=_PPO),
        "ppo-full": training.Workload("distilgpt2", "PPO", [16] * 32, 32, settings=_PPO),
        "grpo": training.Workload("distilgpt2", "GRPO", [64] * 4, 32, settings={"kl_weight": 0}),
        "decode": decoding.Workload("distilgpt2", spread(8, 64, 16), 8, 64, 0.04),
        "decode-llama": decoding.Workload("smollm2-135m", spread(8, 48, 8), 4, 32, 0.06, {"top_p": 0.9}),
        "decode-narrow": decoding.Workload("narrow", [4], 1, 128, 0),
    },
    "cuda": {
        "ilql": training.Workload("llama-1b", "ILQL", spread(64, 1024, 64), settings={"head_width": 2048}),
        "ppo": training.Workload("llama-1b", "PPO", [128] * 256, 128, settings={"minibatches": 4, "epochs": 2}),
        "grpo": training.Workload("llama-1b", "GRPO", spread(64, 512, 32), 256, settings={"kl_weight": 0}),
        "decode": decoding.Workload("llama-1b", spread(32, 512, 16), 8, 256, 0.01),
        "decode-narrow": decoding.Workload("narrow", [4], 1, 128, 0),
    },
}


def measure(device: str, name: str, home: Path) -> None:
    work = WORKLOADS[device][name]
    module = training if isinstance(work, training.Workload) else decoding
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        figures = module.measure(work, home / work.shape, home / f"run-{name}", device)
    if module is training:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        figures["peak GiB"] = (host if device == "cpu" else torch.cuda.max_memory_allocated()) / 2**30
    print(
        f"{name:14}",
        "  ".join(f"{key} {value:.{0 if value >= 100 else 3}f}" for key, value in figures.items()),
        flush=True,
    )


def main(mode: str, *names: str) -> None:
    device = "cuda" if mode == "cuda" else "cpu"
    torch.backends.mkldnn.enabled = mode != "blas"
    if home := os.environ.get("BENCHMARK_HOME"):
        return measure(device, names[0], Path(home))
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"BENCHMARK_HOME": home} | ({"OMP_NUM_THREADS": "1"} if device == "cpu" else {})
        for name in names or WORKLOADS[device]:
            with contextlib.redirect_stderr(io.StringIO()):
                build(WORKLOADS[device][name].shape, Path(home), device)
            subprocess.run([sys.executable, __file__, mode, name], env=env, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:2] in (["cpu"], ["blas"], ["cuda"]) else sys.exit(__doc__)
