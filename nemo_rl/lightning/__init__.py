"""Running an algorithm under Lightning: ranks, data, the run folder, checkpoints and reports."""
