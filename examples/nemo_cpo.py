"""Train with CPO. With no arguments it learns shortest paths from pairs of walks, with no download.

python examples/nemo_cpo.py model.path=MODEL data.train=pairs.jsonl
"""

from nemo_rl.cli import example

if __name__ == "__main__":
    example("cpo")
