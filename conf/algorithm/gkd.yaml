_target_: nemo_rl.algorithms.gkd.GKD
