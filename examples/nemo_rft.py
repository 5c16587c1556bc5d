"""Fine-tune on the best samples. With no arguments it learns shortest paths on a small graph, with no download.

python examples/nemo_rft.py model.path=MODEL data.train=prompts.jsonl reward.fn=rewards.py:score
"""

from nemo_rl.cli import example

if __name__ == "__main__":
    example("rft")
