# @package _global_
task: randomwalks
model: {path: built-in}
reward:
  fn: nemo_rl.tasks.randomwalks:optimality
  metric_fn: nemo_rl.tasks.randomwalks:optimality
generation:
  max_new_tokens: 9
  eval: {temperature: 0}
batch: {size: 20}
optim: {lr: 3e-4}
run: {eval_every: 20}
trainer: {max_steps: 60}
