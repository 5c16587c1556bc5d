# @package _global_
batch: {size: 32}
run: {eval_every: 100}
trainer: {max_steps: 200}
