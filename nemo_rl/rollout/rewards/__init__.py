"""Scores for sampled text, from Python functions and sequence classifiers."""
