# @package _global_
model: {num_layers_unfrozen: 2}
algorithm: {group_size: 2, minibatches: 4, epochs: 2, kl_weight: 0.02, gae_lambda: 1, value_weight: 0.2, head_width: 256}
batch: {size: 32}
optim: {lr: 3e-4, final_ratio: 0.3}
