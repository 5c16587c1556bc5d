_target_: nemo_rl.algorithms.dr_grpo.DrGRPO
