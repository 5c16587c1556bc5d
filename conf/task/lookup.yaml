# @package _global_
task: lookup
model: {path: built-in}
rollout:
  environment: nemo_rl.tasks.lookup:Boxes
  max_turns: 2
reward: {fn: nemo_rl.tasks.lookup:correct}
generation:
  max_new_tokens: 16
  eval: {temperature: 0}
batch: {size: 24}
optim: {lr: 1e-3, warmup_steps: 10, final_ratio: 0.3}
run: {eval_every: 20}
trainer: {max_steps: 80}
