# @package _global_
algorithm: {expectile: 0.9, gamma: 0.9, cql_weight: 0.03, target_rate: 0.2, target_every: 1, beta: 100}
batch: {size: 100}
optim: {lr: 1e-3, warmup_steps: 10}
run: {eval_every: 50}
trainer: {max_steps: 200}
