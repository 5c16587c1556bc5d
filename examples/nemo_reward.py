"""Train a reward model. With no arguments it learns to rank walks on a small graph, with no download.

python examples/nemo_reward.py model.path=MODEL data.train=pairs.jsonl data.holdout=0.05
"""

from nemo_rl.cli import example

if __name__ == "__main__":
    example("reward")
