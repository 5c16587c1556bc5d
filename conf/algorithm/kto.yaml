_target_: nemo_rl.algorithms.kto.KTO
