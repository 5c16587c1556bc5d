"""Train with KTO. With no arguments it learns shortest paths from good and bad walks, with no download.

python examples/nemo_kto.py model.path=MODEL data.train=labelled.jsonl
"""

from nemo_rl.cli import example

if __name__ == "__main__":
    example("kto")
