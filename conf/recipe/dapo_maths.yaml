# DAPO on maths problems with long reasoning, on one node of eight 80 GB GPUs.
# Only planned: `nemo-rl plan` fits it, but it has not been run, and its values are usual ones, not tuned ones.
#
#   nemo-rl train recipe=dapo_maths data.train=problems.parquet reward.fn=rewards.py:correct run.dir=runs/dapo
algorithm: {_target_: dapo, group_size: 16, minibatches: 4}
model: {path: Qwen/Qwen3-8B}
data: {max_length: 18432}
generation: {max_new_tokens: 16384, eval: {temperature: 0.6, top_p: 0.95}}
rollout: {max_staleness: 2}
batch: {size: 128}
optim: {lr: 1e-6, schedule: constant, warmup_steps: 10, weight_decay: 0.1}
run: {eval_every: 20}
trainer: {devices: 8, max_steps: 400}
