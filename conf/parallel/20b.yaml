# @package _global_
# From sixteen 80 GB GPUs.
parallel: {tensor: 4, pipeline: 2, sequence: true}
model: {recompute: true}
