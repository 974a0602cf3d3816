"""SINQ's layout must give back the weights that were packed, whatever their shape and precision."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from quantmill.formats import sinq
from quantmill.quant.uniform import Uniform


@given(
    bits=st.sampled_from([2, 3, 4, 5, 6, 8]),
    group=st.sampled_from([16, 32, 64]),
    rows=st.integers(1, 13),
    groups=st.integers(1, 3),
    seed=st.integers(0, 2**16),
)
def test_unpacking_gives_the_packed_weights(bits, group, rows, groups, seed):
    random = torch.Generator().manual_seed(seed)
    weights = torch.randn(1, rows, group * groups, generator=random)
    columns = (torch.rand(1, group * groups, generator=random) + 0.5).half().float()
    grid = Uniform(bits, group, None, symmetric=False, range="minmax")
    levels = grid.levels(weights, scales := grid.fit(weights))
    unpacked = sinq.unpack(*sinq.pack(grid, levels, scales, columns, torch.float32, square=False))
    torch.testing.assert_close(unpacked, scales.values(levels)[0] * columns)
