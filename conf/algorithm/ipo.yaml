_target_: nemo_rl.algorithms.dpo.IPO
