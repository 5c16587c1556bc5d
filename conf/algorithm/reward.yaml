_target_: nemo_rl.algorithms.reward.Reward
