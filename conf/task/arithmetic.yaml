# @package _global_
task: arithmetic
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
reward:
  fn: nemo_rl.tasks.arithmetic:accuracy
  metric_fn: nemo_rl.tasks.arithmetic:accuracy
generation:
  max_new_tokens: 20
  eval: {temperature: 0}
batch: {size: 8}
optim: {lr: 3e-4}
run: {eval_every: 10}
trainer: {max_steps: 30}
