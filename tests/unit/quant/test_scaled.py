"""Every type comes apart into integers and float16 units without loss, and takes new units."""

import pytest
import torch

from quantmill.quant import scaled, solver
from quantmill.quant.codebooks import GGUF_GRIDS


def stored(kind):
    weights = torch.randn(1, 6, 512, generator=torch.Generator().manual_seed(0)) / 50
    weights[0, 0] = 0
    packed = solver.plain(weights, GGUF_GRIDS[kind], torch.ones(1, 512)).packed
    return packed.reshape(6, 512 // scaled.block_size(kind), -1)


def joined(levels, multiples, units):
    scales = multiples.float() * units
    return (levels * scales[..., :1] + scales[..., 1:].sum(3, keepdim=True)).flatten(1)


@pytest.mark.parametrize("kind", GGUF_GRIDS)
def test_the_parts_give_what_the_blocks_decode_to(kind):
    blocks = stored(kind)
    torch.testing.assert_close(joined(*scaled.unpack(kind, blocks)), scaled.decode(kind, blocks), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("kind", GGUF_GRIDS)
def test_new_units_change_nothing_else(kind):
    blocks = stored(kind)
    levels, multiples, units = scaled.unpack(kind, blocks)
    new = (units * (0.5 + torch.rand(units.shape, generator=torch.Generator().manual_seed(1)))).half().float()
    decoded = scaled.decode(kind, scaled.with_units(kind, blocks, new[:, :, 0]))
    torch.testing.assert_close(decoded, joined(levels, multiples, new), rtol=1e-5, atol=1e-7)
    assert torch.equal(scaled.with_units(kind, blocks, units[:, :, 0]), blocks)


@pytest.mark.parametrize(("matrices", "rows"), [(1, 1), (1, 64), (3, 2)])
def test_rows_of_one_two_bit_block_are_packed(matrices, rows):
    weights = torch.randn(matrices, rows, 64)
    packed, errors, _ = solver.plain(weights, GGUF_GRIDS["Q2_0"], torch.ones(matrices, 64))
    torch.testing.assert_close(scaled.decode("Q2_0", packed.view(-1, 1, 18)), (weights - errors).flatten(0, 1))


def test_the_lowest_level_of_a_byte_keeps_its_sign():
    codes = torch.tensor([-128, 1] * 16, dtype=torch.int8).view(torch.uint8)
    blocks = torch.cat([torch.tensor([-0.5]).half().view(torch.uint8), codes])[None, None]
    assert joined(*scaled.unpack("Q8_0", blocks)).tolist() == [[64, -0.5] * 16]
