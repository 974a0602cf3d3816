"""This package runs MLX variants: unpacked in transformers to measure them, and in mlx-lm to check them."""
