# @package _global_
# A short run: the targets follow closely, and the value losses get most of the say in the trunk.
model: {num_layers_unfrozen: 2}
algorithm:
  q_heads: 1
  head_width: 256
  cql_weight: 0.01
  awac_weight: 0.1
  target_rate: 0.3
  target_every: 1
  beta: 64
batch: {size: 32}
optim: {lr: 3e-4, warmup_steps: 10}
run: {eval_every: 100}
trainer: {max_steps: 400}
