# @package _global_
# From one 80 GB GPU.
parallel: {tensor: 1}
batch: {max_tokens: 8192}
