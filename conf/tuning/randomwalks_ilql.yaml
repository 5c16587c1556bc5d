# @package _global_
batch: {size: 100}
optim: {lr: 1e-3, warmup_steps: 10}
run: {eval_every: 50}
trainer: {max_steps: 200}
