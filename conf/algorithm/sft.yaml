_target_: nemo_rl.algorithms.sft.SFT
