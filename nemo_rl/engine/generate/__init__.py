"""Sampling completions from the weights that are being trained."""
