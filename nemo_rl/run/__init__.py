"""A run under Lightning: the strategy, the data module, evaluation, checkpoints and the run folder."""
