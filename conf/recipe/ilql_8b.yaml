# ILQL on an 8B model, on one node of eight 80 GB GPUs.
# Only planned: `nemo-rl plan` fits it, but it has not been run, and its values are usual ones, not tuned ones.
#
#   nemo-rl train recipe=ilql_8b data.train=scored.jsonl run.dir=runs/ilql
algorithm: ilql
model: {path: Qwen/Qwen3-8B}
data: {max_length: 4096, holdout: 0.01}
batch: {size: 128}
optim: {lr: 5e-6, warmup_ratio: 0.03}
trainer: {devices: 8, max_epochs: 2}
