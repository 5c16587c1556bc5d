"""How much of what a run learned would survive rounding its master weights to bf16."""

import re

import torch

from nemo_rl.models.checkpoint import WEIGHTS, Checkpoint
from nemo_rl.models.tensors import TensorFiles
from nemo_rl.models.weight import TensorSlice

_ROWS = 256  # of each tensor, which is enough for a mean


def change_kept(checkpoint: Checkpoint, base: TensorFiles) -> float:
    """One less the squared error that rounding puts into the change from the base model, over that change's square.

    A step at a learning rate of 1e-6 moves a weight by about a hundredth of the gap between two bf16 numbers.
    """
    error = change = 0.0
    for name, shape in base.shapes.items():
        is_later_expert = re.search(r"\.experts\.[1-9]", name)  # a layer's first is sample enough
        if WEIGHTS + name in checkpoint.tensors and not is_later_expert:
            rows, *columns = shape
            start, trained = torch.empty(2, min(rows, _ROWS), *columns, dtype=torch.float32, device="cpu")
            base.fill(TensorSlice(name, (0,) * start.dim(), start))
            checkpoint.tensors.fill(TensorSlice(WEIGHTS + name, (0,) * start.dim(), trained))
            exact, rounded = trained - start, trained.bfloat16().float() - start.bfloat16().float()
            error += (rounded - exact).double().square().sum().item()
            change += exact.double().square().sum().item()
    return max(0.0, 1 - error / change) if change else 1.0
