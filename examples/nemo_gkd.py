"""Distil a teacher. With no arguments it learns shortest paths from a wider model, with no download.

python examples/nemo_gkd.py model.path=MODEL data.train=chats.jsonl algorithm.teacher=LARGER_MODEL
"""

from nemo_rl.cli import example

if __name__ == "__main__":
    example("gkd")
