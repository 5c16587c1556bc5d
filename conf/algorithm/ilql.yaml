_target_: nemo_rl.algorithms.ilql.ILQL
