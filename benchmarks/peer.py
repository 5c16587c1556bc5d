"""TRL's side of a training workload, at its best settings."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import trl
from datasets import Dataset
from shapes import DTYPES
from torch import Tensor
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)
from trl.experimental import gkd, orpo
from workloads import BETAS, LEARNING_RATE, Job, append_rows, read_rows


class _Record(TrainerCallback):
    def __init__(self, run: Path) -> None:
        self._path = run / "metrics.jsonl"

    def on_log(self, args: Any, state: Any, control: Any, logs: dict, **_: Any) -> None:
        if "loss" in logs:
            append_rows(
                self._path, [{"step": state.global_step} | {f"train/{k}": logs[k] for k in ("loss", "grad_norm")}]
            )


def _unpadded(module: Any, *qkv: Tensor, cu_seq_lens_q: Tensor, max_length_q: int, **_: Any) -> tuple[Tensor, None]:
    """The flash kernel that we use, for a padding-free row. Transformers reaches it only through other packages."""
    query, key, value = (x[0].transpose(0, 1).bfloat16() for x in qkv[:3])
    rows = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    return torch.ops.aten._flash_attention_forward(query, key, value, *rows, 0.0, True, False)[0][None], None


AttentionInterface.register("unpadded", _unpadded)


def _labelled_logits(model: Any, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    hidden = model.base_model(tokens, attention_mask=mask, use_cache=False).last_hidden_state
    return model.lm_head(hidden[:, :-1][labels[:, 1:] != -100])


class _GKD(gkd.GKDTrainer):
    """As shipped it takes logits at every position, on any device."""

    def compute_loss(self, model: Any, inputs: dict, num_items_in_batch: Any = None) -> Tensor:
        batch = inputs["input_ids"], inputs["attention_mask"], inputs["labels"]
        with torch.no_grad():
            teacher = _labelled_logits(self.teacher_model, *batch)
        student = _labelled_logits(model, *batch)
        return self.generalized_jsd_loss(student, teacher, beta=self.beta, num_items_in_batch=num_items_in_batch)


class _ORPO(orpo.ORPOTrainer):
    """As shipped it takes logits at every position, and its likelihood term covers the prompt, unlike ours."""

    def get_batch_samples(self, *arguments: Any) -> tuple:
        batches, count = super().get_batch_samples(*arguments)
        # So that the likelihood term is a mean over the step's tokens, however they fall into micro-batches.
        self._chosen = sum((batch["chosen_labels"] != -100).sum() for batch in batches) / len(batches)
        return batches, count

    def concatenated_forward(self, model: Any, batch: dict) -> tuple[Tensor, ...]:
        joined = self.concatenated_inputs(batch, padding_value=self.padding_value, device=self.accelerator.device)
        tokens, mask, labels = (joined[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels"))
        logits, labelled = _labelled_logits(model, tokens, mask, labels), labels[:, 1:] != -100
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:][labelled], reduction="none")
        sums, counts = losses.new_zeros(labelled.shape).masked_scatter(labelled, losses).sum(1), labelled.sum(1)
        return *(-sums / counts).chunk(2), logits[:1], logits[-1:], sums.chunk(2)[0].sum() / self._chosen


class _GRPO(trl.GRPOTrainer):
    """Trains on our completions, so that the work and the gradients can be compared.

    On a CPU it first samples its own. On a GPU its users would sample with vLLM, which is timed apart.
    """

    ours: ClassVar[dict[int, list[list[int]]]] = {}  # by step

    def _generate_single_turn(self, *arguments: Any) -> tuple:
        completions = self.ours.get(self.state.global_step + 1)
        if completions and not self.args.use_cpu:
            return completions, None, None
        own, *rest = super()._generate_single_turn(*arguments)
        return completions or own, *rest


def _alternate(completions: list[str], **_: Any) -> list[float]:
    return [(-1.0) ** number for number in range(len(completions))]


def _arguments(job: Job, run: Path, steps: int) -> dict[str, Any]:
    work = job.work
    rows = len(work.prompts) * (work.completions or 1)
    shared = {
        "output_dir": run,
        "max_steps": steps,
        "per_device_train_batch_size": work.peer_rows or rows,
        "gradient_accumulation_steps": rows // (work.peer_rows or rows),
        "train_sampling_strategy": "sequential",
        "use_cpu": job.device == "cpu",
        "bf16": job.device == "cuda",
        "activation_checkpointing": False,
        "use_liger_kernel": job.device == "cuda" and bool(find_spec("liger_kernel")),
        "optim": "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "adam_beta1": BETAS[0],
        "adam_beta2": BETAS[1],
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    if work.shape.startswith("experts"):  # as we have no balancing loss by default
        shared["router_aux_loss_coef"] = 0.0
    if work.algorithm != "orpo":
        shared["pad_to_multiple_of"] = None  # by default 128, so that shapes recur; here every step has the same
    if work.algorithm == "grpo":  # the rewards are standardised already; TRL would divide by the sample deviation
        sampling = {"num_generations": work.completions, "max_completion_length": work.max_new_tokens}
        return shared | sampling | {"beta": 0.0, "scale_rewards": "none", "shuffle_dataset": False}
    own = {"sft": {"padding_free": work.padding_free}, "gkd": {"lmbda": 0.0}}.get(work.algorithm, {})
    beta = {"beta": work.settings["beta"]} if "beta" in work.settings else {}
    return shared | own | beta | {"max_length": 8192 if work.algorithm in ("orpo", "gkd") else None}


def trainer(job: Job, run: Path, steps: int) -> Any:
    work, folder = job.work, job.folder
    # This switch, which is off on a CPU, takes logits at labelled positions only. The kernels have their own.
    trl.trainer.utils._use_triton = lambda _: True
    tokenizer, rows = AutoTokenizer.from_pretrained(folder / "model"), read_rows(folder / "train.jsonl")
    # Trained weights are fp32 on a GPU too, as our master weights are; products are then in bf16.
    kind = AutoModelForSequenceClassification if work.algorithm == "reward" else AutoModelForCausalLM
    attention = "unpadded" if job.device == "cuda" and work.padding_free else "sdpa"
    load = partial(kind.from_pretrained, attn_implementation=attention, dtype=DTYPES[job.device])
    model, extras = load(folder / "model", **{} if work.lora_rank else {"dtype": torch.float32}), {}
    if work.lora_rank:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    if work.algorithm in ("dpo", "kto"):
        extras["ref_model"] = load(folder / "model")
    if work.algorithm == "grpo":
        extras["reward_funcs"] = _alternate
    if work.algorithm == "gkd":  # its collator takes chat messages or ids
        extras["teacher_model"] = load(folder / "teacher")
        rows = [row | tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token).data for row in rows]
    make, config = {
        "sft": (trl.SFTTrainer, trl.SFTConfig),
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "kto": (trl.KTOTrainer, trl.KTOConfig),
        "reward": (trl.RewardTrainer, trl.RewardConfig),
        "orpo": (_ORPO, orpo.ORPOConfig),
        "gkd": (_GKD, gkd.GKDConfig),
        "grpo": (_GRPO, trl.GRPOConfig),
    }[work.algorithm]
    data, arguments = Dataset.from_list(rows), config(**_arguments(job, run, steps))
    if work.algorithm == "kto":  # it always shuffles, so it gets the order that its shuffle restores
        order = Dataset.from_dict({"row": range(len(rows))}).shuffle(seed=arguments.seed)["row"]
        data = data.select(np.argsort(list(order)))
    return make(
        model, args=arguments, train_dataset=data, processing_class=tokenizer, callbacks=[_Record(run)], **extras
    )


def main(job: Job, our_replies: dict[int, list[list[int]]], run: Path) -> None:
    _GRPO.ours = our_replies
    trainer(job, run, job.work.steps + 2).train()
