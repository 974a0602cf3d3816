"""The `gptq` method rounds a matrix column by column, and lets the later columns make up for each one's error."""

from quantmill.methods.safetensors.method import GROUPED_KEYS, SafetensorsMethod


class Gptq(SafetensorsMethod):
    name, keys, bits = "gptq", ("bits", "symmetric", *GROUPED_KEYS), (4, 8)
    calibrated = True


REGISTERED = (Gptq(),)
