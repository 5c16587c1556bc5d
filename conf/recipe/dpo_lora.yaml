# DPO with LoRA on an 8B model, on one 80 GB GPU.
# Only planned: `nemo-rl plan` fits it, but it has not been run, and its values are usual ones, not tuned ones.
#
#   nemo-rl train recipe=dpo_lora data.train=pairs.jsonl run.dir=runs/dpo
algorithm: dpo
model: {path: Qwen/Qwen3-8B, lora: {rank: 16}}
data: {max_length: 4096, holdout: 0.01}
batch: {size: 64}
optim: {warmup_ratio: 0.05}
trainer: {devices: 1, max_epochs: 1}
