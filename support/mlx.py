"""This module makes MLX variants of tiny models inside a test's own process."""

from quantmill.evaluate import parity
from quantmill.methods.mlx import building, measuring
from support import checkpoints

WINDOWS = [window[:64] for window in checkpoints.WINDOWS[:8]]
PROBE = checkpoints.PROBE[:24]


def builder_for(source, device="cpu", **keys):
    builder = checkpoints.builder_for(source, {"method": "tuned", "format": "mlx", **keys}, device)
    builder.windows, builder.probe = WINDOWS, PROBE
    return builder


def make(source, work, device="cpu", **keys):
    """Return the variant's folder and its record."""
    builder, moments = builder_for(source, device, **keys), work / "moments"
    chosen = building.allocate(measuring.measure(builder, work, moments), builder.scheme)
    return work / "made", building.build(builder, chosen, moments, work / "made")


def error(expected, found):
    return parity.typical(parity.logit_errors(expected, found))
