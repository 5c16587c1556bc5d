_target_: nemo_rl.algorithms.ppo.PPO
