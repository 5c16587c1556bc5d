"""Our sampler against Hugging Face's `generate`, on the same prompts, settings and weights."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from pytorch_lightning import Trainer
from shapes import text
from transformers import AutoModelForCausalLM, AutoTokenizer

import nemo_rl


@dataclass
class Workload:
    shape: str
    lengths: list[int]  # of the prompts
    replies: int  # to each
    max_new_tokens: int
    eos_share: float  # of the vocabulary; a random model's replies then end at uneven lengths
    settings: dict = field(default_factory=dict)


def _rate(generate: Callable[[], int]) -> float:
    began = time.perf_counter()
    return generate() / (time.perf_counter() - began)


def measure(work: Workload, model: Path, run: Path, device: str) -> dict[str, float]:
    rng, dtype = random.Random(0), torch.float32 if device == "cpu" else torch.bfloat16
    prompts = [text(rng, length) for length in work.lengths]
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    eos = [0, *rng.sample(range(peer.config.vocab_size), int(work.eos_share * peer.config.vocab_size))]
    options = {"max_new_tokens": work.max_new_tokens, "top_k": 0} | work.settings

    algorithm = nemo_rl.GRPO({"path": model, "num_layers_unfrozen": 0}, generation={"max_new_tokens": 1}, kl_weight=0)
    precision = "32-true" if device == "cpu" else "bf16-mixed"
    strategy = nemo_rl.MegatronStrategy(run={"dir": run})
    trainer = Trainer(strategy=strategy, accelerator=device, devices=1, precision=precision, max_steps=0, logger=False)
    trainer.fit(algorithm, nemo_rl.DataModule(eval=prompts[:1]))

    def ours() -> int:
        outputs = algorithm.generate([p for p in prompts for _ in range(work.replies)], eos_ids=eos, **options)
        return sum(len(output.split()) for output in outputs)

    def theirs() -> int:
        batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        replies = peer.generate(
            **batch, do_sample=True, num_return_sequences=work.replies, eos_token_id=eos, pad_token_id=0, **options
        )[:, batch.input_ids.shape[1] :]
        tokenizer.batch_decode(replies, skip_special_tokens=True)
        return (~torch.isin(replies, torch.tensor(eos, device=device))).sum().item()

    slow = device == "cpu" and work.shape != "narrow"
    pairs = [(_rate(ours), _rate(theirs)) for _ in range(1 if slow else 4)][0 if slow else 1 :]
    mine, other = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    return {"ours/HF": mine / other, "tokens/s": mine, "HF tokens/s": other}
