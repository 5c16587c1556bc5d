_target_: nemo_rl.algorithms.gspo.GSPO
