"""A file against the curve of stock files."""

import math

import pytest

from quantmill.evaluate.against_stock import compare

# The file of 250 bytes is worse than the line between its neighbours, so it is no baseline.
STOCK = [(size, math.log(kld)) for size, kld in [(100, 0.4), (200, 0.1), (250, 0.09), (300, 0.025)]]


@pytest.mark.parametrize(
    ("size", "kld", "ratio", "saved_bytes"),
    [
        (200, 0.05, 0.5, 50),
        (150, 0.1, 0.5, 50),
        (250, 0.09, 1.8, -42),
        (99.9, 0.2, 0.5, 50),
        (300, 0.01, 0.4, None),
        (50, 0.4, None, 50),
    ],
)
def test_the_ratio_and_the_saving_follow_the_lowest_line(size, kld, ratio, saved_bytes):
    found = compare((size, math.log(kld)), STOCK)
    assert (found.kld_ratio, found.bytes_saved) == (ratio and pytest.approx(ratio), saved_bytes)


def test_the_curve_is_not_extended():
    assert compare((400, math.log(0.001)), STOCK) is None and compare((200, 0), []) is None
