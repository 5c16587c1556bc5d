"""Train with DPO. With no arguments it learns shortest paths from pairs of walks, with no download.

python examples/nemo_dpo.py model.path=MODEL data.train=pairs.jsonl model.lora.rank=16 optim.lr=1e-4
"""

from nemo_rl.cli import example

if __name__ == "__main__":
    example("dpo")
