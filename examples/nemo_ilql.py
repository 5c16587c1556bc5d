"""Train with ILQL. With no arguments it learns shortest paths on a small graph, with no download.

python examples/nemo_ilql.py +trainer.devices=8 parallel=tp2_pp2
python examples/nemo_ilql.py task=sentiment
python examples/nemo_ilql.py model.path=MODEL data.train=scored.jsonl
"""

from nemo_rl.cli import example

if __name__ == "__main__":
    example("ilql")
