# @package _global_
algorithm: {beta: 1}
batch: {size: 64}
