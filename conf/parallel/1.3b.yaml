# @package _global_
# From one 80 GB GPU.
parallel: {tensor: 1}
