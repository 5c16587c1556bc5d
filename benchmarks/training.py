"""Training steps through `nemo_rl.train`'s own loop, against the matrix work that their maths needs."""

import json
import random
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from pytorch_lightning import Callback, Trainer
from shapes import text

import nemo_rl


@dataclass
class Workload:
    shape: str
    algorithm: str
    lengths: list[int]  # of the rows, or of the prompts if there is a reply
    reply: int = 0
    unfrozen: int | None = None
    settings: dict = field(default_factory=dict)


def needed_flop(work: Workload, algorithm: nemo_rl.Algorithm) -> float:
    """Products with weights alone: two operations a weight forward, and two for each of its two gradients."""
    a, s = algorithm.source.architecture, algorithm.settings
    layer = a.hidden * (2 * (a.heads + a.kv_heads) * a.head_size + (2 + a.gated) * a.ffn)
    output = a.hidden * a.vocabulary
    heads = sum(h.width * (a.hidden + (a.vocabulary if h.vocabulary else 1)) for h in algorithm.heads())
    if not work.reply:
        return 6 * sum(length - 1 for length in work.lengths) * (a.layers * layer + output + heads)
    replies = len(work.lengths) * s.group_size
    tokens, chosen = sum(work.lengths) + replies * (work.reply - 1), replies * work.reply
    trained = layer * (a.layers if work.unfrozen is None else work.unfrozen)
    decoding = 2 * (tokens * a.layers * layer + chosen * output)
    frozen = 2 * tokens * (a.layers * layer - trained)
    scoring = 2 * (tokens * trained + chosen * output) * (algorithm.needs_reference + (algorithm.passes != (1, 1)))
    update = 6 * (tokens * trained + chosen * heads) + (6 if work.unfrozen is None else 4) * chosen * output
    return decoding + frozen + scoring + s.epochs * update


def product_rate(device: str) -> float:
    """The best rate of `torch.mm` over a few large shapes, in operations a second."""
    dtype, scale, repeats = (torch.float32, 1, 1) if device == "cpu" else (torch.bfloat16, 8, 10)
    best = 0.0
    for m, k, n in ((1024, 1024, 1024), (1024, 768, 3072), (2048, 1536, 1024)):
        left, right = (torch.randn(rows * scale, k * scale, dtype=dtype, device=device) for rows in (m, n))
        out = left @ right.T
        for _ in range(4):
            out[0, 0].item()
            began = time.perf_counter()
            for _ in range(repeats):
                torch.mm(left, right.T, out=out)
            out[0, 0].item()
            best = max(best, 2 * m * k * n * scale**3 * repeats / (time.perf_counter() - began))
    return best


class _Done(Exception):
    pass


class _StopAfter(Callback):
    """Leaves before the final checkpoint and export, which are no part of a step."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step == self._steps:
            raise _Done


def measure(work: Workload, model: Path, run: Path, device: str) -> dict[str, float]:
    rng, steps = random.Random(0), 3 if device == "cpu" else 4
    lengths = work.lengths * (steps + 1)
    if work.reply:
        rows = [{"prompt": text(rng, length)} for length in lengths]
    else:  # EOS is the last token
        rows = [{"text": text(rng, length - 1), "reward": rng.random()} for length in lengths]
    algorithm = getattr(nemo_rl, work.algorithm)(
        {"path": model, "num_layers_unfrozen": work.unfrozen},
        reward_fn=(lambda outputs: [rng.random() for _ in outputs]) if work.reply else None,
        generation={"max_new_tokens": work.reply or 1, "eval": {"max_new_tokens": 1}},
        **work.settings,
    )
    trainer = Trainer(
        strategy=nemo_rl.MegatronStrategy(run={"dir": run}),
        accelerator=device,
        devices=1,
        precision="32-true" if device == "cpu" else "bf16-mixed",
        max_epochs=1,
        logger=False,
        callbacks=[_StopAfter(steps)],
    )
    rate = product_rate(device)
    try:
        trainer.fit(
            algorithm, nemo_rl.DataModule(rows, rows[:1] if work.reply else None, len(work.lengths), shuffle=False)
        )
    except _Done:
        rate = max(rate, product_rate(device))
    logged = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    timed = [row for row in logged if row["step"] > 1]
    seconds = {key[5:]: statistics.median(row[key] for row in timed) for key in timed[0] if key.startswith("time/")}
    flop = needed_flop(work, algorithm)
    return {"step/floor": seconds["step"] * rate / flop, "GFLOP": flop / 1e9, "mm GFLOP/s": rate / 1e9, **seconds}
