"""Train with PPO. With no arguments it learns shortest paths on a small graph, with no download.

python examples/nemo_ppo.py +trainer.devices=8 parallel=tp2_pp2
python examples/nemo_ppo.py task=sentiment
python examples/nemo_ppo.py model.path=MODEL data.train=prompts.jsonl reward.fn=rewards.py:score
"""

from nemo_rl.cli import example

if __name__ == "__main__":
    example("ppo")
