"""Scoring and updating: packing, Megatron's schedules and its distributed optimizer."""
