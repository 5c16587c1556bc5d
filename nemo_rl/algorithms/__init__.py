"""One Lightning module a file. `base` holds the loop that they all share."""
