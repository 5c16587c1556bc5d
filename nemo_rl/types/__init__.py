"""The nouns that algorithms, rollouts and the engine share."""
