"""Where experience comes from: sampled completions, their rewards, and `make_experience`."""
