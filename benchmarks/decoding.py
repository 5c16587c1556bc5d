"""Our sampler or Hugging Face's `generate`, from text to text on the same prompts, settings and weights."""

import signal
from collections.abc import Callable
from pathlib import Path

import torch
from shapes import DTYPES
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import Job, append_rows, step_rows

# From prompts, `max_new_tokens` and a temperature to completions without their EOS.
Generate = Callable[[list[str], int, float], list[str]]


def ours(job: Job, run: Path) -> Generate:
    from pytorch_lightning import Trainer

    import nemo_rl

    lora = {"lora": {"rank": job.work.lora_rank, "path": job.folder / "adapter"}} if job.work.lora_rank else {}
    algorithm = nemo_rl.GRPO({"path": job.folder / "model"} | lora, generation={"max_new_tokens": 1}, kl_weight=0)
    precision = "32-true" if job.device == "cpu" else "bf16-mixed"
    strategy = nemo_rl.MegatronStrategy(run={"dir": run / "load"})
    trainer = Trainer(
        strategy=strategy, accelerator=job.device, devices=1, precision=precision, max_steps=0, logger=False
    )
    trainer.fit(algorithm, nemo_rl.DataModule(eval=["w2."]))
    return lambda prompts, length, temperature: algorithm.generate(
        prompts, max_new_tokens=length, temperature=temperature
    )


def theirs(job: Job, run: Path) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(job.folder / "model", dtype=DTYPES[job.device]).to(job.device)
    tokenizer = AutoTokenizer.from_pretrained(job.folder / "model", padding_side="left")
    ends = set(model.generation_config.eos_token_id)
    torch.manual_seed(0)

    def generate(prompts: list[str], length: int, temperature: float) -> list[str]:
        batch = tokenizer(prompts, padding=True, return_tensors="pt").to(job.device)
        sampling = {"do_sample": True, "top_k": 0} if temperature else {}
        rows = model.generate(**batch, max_new_tokens=length, pad_token_id=0, **sampling)[:, batch.input_ids.shape[1] :]
        return tokenizer.batch_decode([[token for token in row if token not in ends] for row in rows.tolist()])

    return generate


def main(job: Job, side: str, run: Path) -> None:
    work, generate = job.work, (theirs if side == "peer" else ours)(job, run)
    for step in range(1, work.steps + 2):
        prompts = [row["prompt"] for row in step_rows(work, step) for _ in range(work.completions)]
        completions = generate(prompts, 4, 0) if step == 1 else generate(prompts, work.max_new_tokens, 1)
        lengths = [min(len(completion.split()) + 1, work.max_new_tokens) for completion in completions]
        greedy = {"greedy": [completion.split() for completion in completions]} if step == 1 else {}
        append_rows(run / "metrics.jsonl", [{"step": step, "lengths": lengths, **greedy}])
    signal.pause()  # the peak memory is read from a living process
