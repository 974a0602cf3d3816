"""Whatever a packer is given, the gguf package must decode the weights that ggml's formats define."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from quantmill.config.gguf_types import NARROW_TYPES, WIDE_TYPES
from quantmill.quant import packing

IQ4_LEVELS = gguf.quants.IQ4_NL.kvalues
# Each type has the level of each code, the number of groups in a block, and the range of the groups' scales.
FORMATS = {
    "Q4_0": (range(-8, 8), 1, (1, 1)),
    "Q4_1": (range(16), 1, (1, 1)),
    "Q5_0": (range(-16, 16), 1, (1, 1)),
    "Q5_1": (range(32), 1, (1, 1)),
    "Q8_0": (range(-127, 128), 1, (1, 1)),
    "IQ4_NL": (IQ4_LEVELS, 1, (1, 1)),
    "IQ4_XS": (IQ4_LEVELS, 8, (-32, 31)),
    "Q2_K": (range(4), 16, (0, 15)),
    "Q3_K": (range(-4, 4), 16, (-32, 31)),
    "Q4_K": (range(16), 8, (0, 63)),
    "Q5_K": (range(32), 8, (0, 63)),
    "Q6_K": (range(-32, 32), 16, (-128, 127)),
}


@pytest.mark.parametrize("kind", sorted({*WIDE_TYPES, *NARROW_TYPES}))
@settings(max_examples=20)
@given(data=st.data())
def test_a_packed_block_decodes_to_its_levels_times_its_scales(kind, data):
    (levels, groups, scale_range), number = FORMATS[kind], gguf.GGMLQuantizationType[kind]
    (weights, block_bytes), count = gguf.GGML_QUANT_SIZES[number], data.draw(st.integers(1, 3))
    codes = data.draw(arrays(np.uint8, (count, weights), elements=st.integers(0, len(levels) - 1)))
    scales, minima = (data.draw(arrays(np.int16, (count, groups), elements=st.integers(*scale_range))) for _ in "sm")
    units = data.draw(arrays(np.float16, (count, 2), elements=st.floats(-65504, 65504, width=16)))

    packed = packing.pack(kind, packing.Blocks(*map(torch.from_numpy, (codes, scales, minima, units))))

    scale_unit, minimum_unit = units.astype(np.float32).T[..., None, None]
    expected = scale_unit * scales[..., None] * np.float32(levels)[codes].reshape(count, groups, -1)
    if levels[0] == 0:  # A block of 32 adds its minimum, and a block of 256 subtracts its minima.
        expected += (1 if groups == 1 else -1) * minimum_unit * minima[..., None]
    assert packed.shape == (count, block_bytes)
    np.testing.assert_array_equal(gguf.dequantize(packed.numpy(), number), expected.reshape(count, -1))
