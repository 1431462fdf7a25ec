"""The game step, the path-sum games, the zanni game and plain circadian games."""
