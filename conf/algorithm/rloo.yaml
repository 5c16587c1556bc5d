_target_: nemo_rl.algorithms.rloo.RLOO
