# @package _global_
algorithm: {group_size: 8, minibatches: 2, epochs: 2, kl_weight: 0.01}
