# @package _global_
algorithm: {kl_weight: 0.04}
