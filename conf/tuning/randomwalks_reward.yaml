# @package _global_
data: {holdout: 0.1}
