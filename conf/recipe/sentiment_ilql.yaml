# @package _global_
model: {num_layers_unfrozen: 2}
algorithm: {head_width: 256, target_rate: 0.2, target_every: 1, beta: 8}
batch: {size: 32}
optim: {lr: 3e-4, warmup_steps: 10}
run: {eval_every: 50}
trainer: {max_steps: 200}
