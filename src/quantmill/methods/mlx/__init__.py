"""Tuned variants for mlx-lm, the runtime of Apple silicon, have grids and a writer of their own."""
