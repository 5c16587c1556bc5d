"""Process groups, the collectives between them, and what Megatron needs to run on a CPU."""
