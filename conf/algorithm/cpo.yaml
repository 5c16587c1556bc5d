_target_: nemo_rl.algorithms.cpo.CPO
