# @package _global_
task: sentiment
model: {path: distilbert/distilgpt2}
reward: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english}
generation: {max_new_tokens: 24}
batch: {size: 8}
optim: {lr: 2e-5}
run: {eval_every: 10}
trainer: {max_steps: 30}
