_target_: nemo_rl.algorithms.cispo.CISPO
