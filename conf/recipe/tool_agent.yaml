# GRPO for an agent that calls tools over several turns, on one node of eight 80 GB GPUs.
# Only planned: `nemo-rl plan` fits it, but it has not been run, and its values are usual ones, not tuned ones.
#
#   nemo-rl train recipe=tool_agent data.train=tasks.jsonl rollout.tools=tools.py:TOOLS reward.fn=rewards.py:solved
algorithm: {_target_: grpo, group_size: 8, clip_high: 0.28}
model: {path: Qwen/Qwen3-4B-Instruct-2507}
data: {max_length: 16384}
generation: {max_new_tokens: 12288}
rollout: {max_turns: 12, max_staleness: 2}
batch: {size: 64}
optim: {lr: 1e-6, schedule: constant, warmup_steps: 10}
run: {eval_every: 20}
trainer: {devices: 8, max_steps: 300}
