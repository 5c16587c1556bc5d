"""The matrix work that a workload's maths needs, and the rate at which this machine does such work."""

import time
from collections.abc import Sequence

import shapes
import torch
from workloads import Workload

from nemo_rl.models.config import describe


def needed_flop(work: Workload, answers: Sequence[int]) -> float:
    """Two operations a weight forward, and two for each gradient that is wanted.

    A shared prompt counts once, an answer's last token is never read, and logits count at chosen tokens only.
    """
    c = shapes.config(work.shape)
    hidden, layers, vocabulary = c.hidden_size, c.num_hidden_layers, c.vocab_size
    if c.model_type == "gpt2":
        linears = [(hidden, 3 * hidden), (hidden, hidden), *[(hidden, 4 * hidden)] * 2]
    else:
        linears = [(hidden, hidden), (hidden, c.num_key_value_heads * c.head_dim)] * 2
        linears += [(hidden, c.intermediate_size)] * 3
    chosen = sum(answers)
    tokens = sum(work.prompts) + chosen - len(answers)
    layer = sum(m * n for m, n in linears)
    if c.model_type in ("qwen3_moe", "qwen3_5_text"):
        layer = sum(map(describe(c.to_dict()).active_weights, range(layers))) / layers
    trunk, logits = 2 * tokens * layers * layer, 2 * chosen * hidden * vocabulary  # of a forward pass
    if work.attention:  # two products with each earlier token
        trunk += sum(2 * hidden * layers * (p + a - 1) ** 2 for p, a in zip(work.prompts, answers, strict=True))
    forward, width = trunk + logits, work.settings.get("head_width", 2 * hidden)
    if work.lora_rank:
        return 2 * forward + 6 * tokens * layers * work.lora_rank * sum(m + n for m, n in linears)
    if work.algorithm == "ppo":  # sampling, the frozen layers once, old and reference scores, and the updates
        trained = trunk * (work.unfrozen or layers) / layers
        update = 3 * trained + (2 if work.unfrozen else 3) * logits + 6 * chosen * width * (hidden + 1)
        return forward + (trunk - trained) + 2 * (trained + logits) + work.settings["epochs"] * update
    full = work.settings.get("q_head") == "full"
    heads = width * (3 * hidden + 2 * vocabulary + 1) if full else hidden * (hidden + 2 * 256)
    mismatched = 2 * (chosen - len(answers)) * layers * layer + logits  # other answers, after the same prompts
    return {
        "decode": forward,
        "sft": 3 * forward,
        "orpo": 3 * forward,
        "dpo": 4 * forward,  # with the reference
        "gkd": 4 * forward,  # with the teacher
        "grpo": 4 * forward,  # with sampling
        "kto": 4 * forward + 2 * mismatched,
        "reward": 6 * (tokens + len(answers)) * layers * layer,
        "ilql": 3 * forward + 6 * chosen * heads,
    }[work.algorithm]


def product_rate(device: str) -> float:
    """The best rate of `torch.mm` over a few large shapes, in operations a second."""
    scale, repeats = (1, 1) if device == "cpu" else (8, 10)
    best = 0.0
    for m, k, n in ((1024, 1024, 1024), (1024, 768, 3072), (2048, 1536, 1024)):
        left, right = (torch.randn(x * scale, k * scale, dtype=shapes.DTYPES[device], device=device) for x in (m, n))
        out = left @ right.T
        for _ in range(3):
            out[0, 0].item()
            began = time.perf_counter()
            for _ in range(repeats):
                torch.mm(left, right.T, out=out)
            out[0, 0].item()
            best = max(best, 2 * m * k * n * scale**3 * repeats / (time.perf_counter() - began))
    return best
