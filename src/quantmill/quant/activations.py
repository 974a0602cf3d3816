"""llama.cpp rounds a matrix's inputs to 8 bits, and on a CPU the matrix's type decides how coarsely.

Types with blocks of 256 weights meet inputs that share a scale among 256 values, where other types meet blocks of 32.
One outlier then coarsens eight times as many values, which can cost more than the rounding of the weights does.
"""

import torch
from torch import Tensor

from quantmill.quant.grids import STEP, SUPERBLOCK

_HIGHEST_LEVEL = 127


def coarse_loss(inputs: Tensor, gradients: Tensor, row_sizes: Tensor) -> Tensor:
    """Return the KLD that the larger blocks add, summed over tokens.

    `inputs` is [tokens, columns], `gradients` is [tokens, rows] at the outputs, and `row_sizes` has the rows' norms.
    """
    if inputs.shape[1] % SUPERBLOCK:
        return inputs.new_zeros(())
    added_noise = _noise(inputs, SUPERBLOCK) - _noise(inputs, STEP)
    return (added_noise * (gradients * row_sizes).square_().sum(1)).sum() / 2


def _noise(inputs: Tensor, block: int) -> Tensor:
    """Return the mean squared error of each token's values. A small one becomes zero, and errs by no more than that."""
    squares = inputs.square().unflatten(1, (-1, block))
    return torch.minimum(squares, squares.amax(2, keepdim=True) / (12 * _HIGHEST_LEVEL**2)).mean((1, 2))
