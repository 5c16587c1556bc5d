# @package _global_
# From sixty-four 80 GB GPUs.
parallel: {tensor: 8, pipeline: 4, sequence: true}
model: {recompute: true, offload_reference: true}
