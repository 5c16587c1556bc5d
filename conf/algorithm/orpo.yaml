_target_: nemo_rl.algorithms.orpo.ORPO
