"""Fine-tune on answers. With no arguments it imitates the best walks on a small graph, with no download.

python examples/nemo_sft.py model.path=MODEL data.train=chats.jsonl
"""

from nemo_rl.cli import example

if __name__ == "__main__":
    example("sft")
