# PPO on an 8B model, on one node of eight 80 GB GPUs.
# Only planned: `nemo-rl plan` fits it, but it has not been run, and its values are usual ones, not tuned ones.
#
#   nemo-rl train recipe=ppo_8b data.train=prompts.jsonl reward.fn=rewards.py:score run.dir=runs/ppo
algorithm: ppo
model: {path: Qwen/Qwen3-8B}
data: {max_length: 4096, chat_template_kwargs: {enable_thinking: false}}
generation: {max_new_tokens: 1024}
batch: {size: 256}
optim: {lr: 1e-6, schedule: constant, warmup_steps: 10}
trainer: {devices: 8, max_steps: 500}
