# GRPO on a mixture of experts, on four Slurm nodes of eight 80 GB GPUs.
# Only planned: `nemo-rl plan` fits it, but it has not been run, and its values are usual ones, not tuned ones.
#
#   sbatch --nodes=4 --gpus-per-node=8 containers/train.sbatch recipe=grpo_moe data.train=FILE reward.fn=FILE.py:NAME
algorithm: {_target_: grpo, group_size: 16, clip_high: 0.28}
model: {path: Qwen/Qwen3-30B-A3B}
parallel: {expert: 8}
data: {max_length: 6144}
generation: {max_new_tokens: 4096}
rollout: {max_staleness: 1}
batch: {size: 128}
optim: {lr: 1e-6, schedule: constant, warmup_steps: 10}
trainer: {devices: 8, num_nodes: 4, max_steps: 500}
