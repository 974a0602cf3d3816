import gguf
import numpy as np
import pytest
import torch

from quantmill.quant import solver
from quantmill.quant.codebooks import GGUF_GRIDS
from quantmill.quant.rescaling import rescaled


@pytest.mark.parametrize("kind", GGUF_GRIDS)
def test_rescaled_rows_decode_to_the_old_ones_times_their_gains(kind):
    weights, gains = torch.randn(1, 4, 512, generator=torch.Generator().manual_seed(0)), [0.7, 1.0, 1.01, 1.9]
    packed, number = (
        solver.plain(weights, GGUF_GRIDS[kind], torch.ones(1, 512)).packed[0],
        gguf.GGMLQuantizationType[kind],
    )
    blocks = rescaled(kind, packed.reshape(4, -1, gguf.GGML_QUANT_SIZES[number][1]), torch.tensor(gains))
    before, after = (gguf.quants.dequantize(own.reshape(4, -1).numpy(), number) for own in (packed, blocks))
    np.testing.assert_allclose(after, before * np.array(gains)[:, None], atol=0.008)
    assert np.array_equal(after[1], before[1])
