"""The `int8` and `fp8` methods round each weight to the nearest 8-bit level, and can quantize activations too."""

from quantmill.config.expansion import Scheme
from quantmill.methods.safetensors.method import SafetensorsMethod


class Int8(SafetensorsMethod):
    name, keys = "int8", ("granularity", "symmetric", "range", "activations", "keep", "max_memory")
    defaults = {"bits": 8, "granularity": "channel", "range": "minmax"}

    def needs_calibration(self, scheme: Scheme) -> bool:
        """Quantized activations are smoothed first, as in SmoothQuant, which needs their statistics."""
        return scheme.activations


class Fp8(SafetensorsMethod):
    name, keys = "fp8", ("granularity", "activations", "keep", "max_memory")
    defaults = {**Int8.defaults, "activations": True}


REGISTERED = (Int8(), Fp8())
