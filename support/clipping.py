"""This is a safetensors method from outside the package, with a config key of its own."""

from pydantic import Field

from quantmill.methods.safetensors.method import GROUPED_KEYS, SafetensorsMethod


class Clipped(SafetensorsMethod):
    name, keys, bits = "clipped", ("bits", "clip", *GROUPED_KEYS), (4, 8)
    new_keys = {"clip": (float | None, Field(None, gt=0, description="Clip weights at this many deviations."))}
    defaults = {"clip": 3.0}

    def round(self, scheme, given):
        from quantmill.calibration import rounding

        limit = scheme.clip * given.weights.std()
        return rounding.nearest(given.weights.clamp(-limit, limit), given.grid)


REGISTERED = (Clipped(),)
