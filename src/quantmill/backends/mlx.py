"""This backend measures MLX variants in transformers, with exactly the weights that mlx-lm computes with."""

from quantmill.backends.transformers import Transformers
from quantmill.config.methods import MLX


class UnpackedMlx(Transformers):
    """Away from Apple silicon, mlx-lm's quantized products are too slow for more than a check of a few tokens."""

    format = MLX


REGISTERED = (UnpackedMlx(),)
