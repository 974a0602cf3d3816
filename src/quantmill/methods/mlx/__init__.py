"""This package makes tuned variants for mlx-lm, the runtime of Apple silicon."""
