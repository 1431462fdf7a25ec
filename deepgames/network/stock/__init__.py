"""Ordinary Flax models that configs can name. They use nothing of deepgames."""
