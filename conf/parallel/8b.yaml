# @package _global_
# From eight 80 GB GPUs.
parallel: {tensor: 4, sequence: true}
