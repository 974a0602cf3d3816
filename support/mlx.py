"""This module makes MLX variants of tiny models inside a test's own process."""

from quantmill.evaluate import parity
from support import checkpoints

WINDOWS = [window[:64] for window in checkpoints.WINDOWS[:8]]
PROBE = checkpoints.PROBE[:24]


def builder_for(source, device="cpu", **keys):
    return checkpoints.builder_for(source, {"method": "tuned", "format": "mlx", **keys}, device, WINDOWS, PROBE)


def make(source, work, device="cpu", **keys):
    """Return the variant's folder and its record."""
    return work / "made", checkpoints.quantize(builder_for(source, device, **keys), work / "made")[1]


def error(expected, found):
    return parity.typical(parity.logit_errors(expected, found))
