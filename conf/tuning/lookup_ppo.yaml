# @package _global_
algorithm: {group_size: 8, minibatches: 1, epochs: 2, kl_weight: 0}
