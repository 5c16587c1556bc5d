# @package _global_
model: {num_layers_unfrozen: 2}
algorithm: {minibatches: 2, epochs: 2}
batch: {size: 64}
optim: {lr: 1e-4}
