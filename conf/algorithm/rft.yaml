_target_: nemo_rl.algorithms.rft.RFT
