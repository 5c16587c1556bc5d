# @package _global_
algorithm: {teacher: built-in}
batch: {size: 64}
optim: {lr: 2e-3, warmup_steps: 10}
run: {eval_every: 50}
trainer: {max_steps: 150}
