_target_: nemo_rl.algorithms.dapo.DAPO
