_target_: nemo_rl.algorithms.grpo.GRPO
