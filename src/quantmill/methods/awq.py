"""The `awq` method scales up the columns that meet large activations, and then rounds to the nearest level."""

from quantmill.methods.safetensors.method import GROUPED_KEYS, SafetensorsMethod


class Awq(SafetensorsMethod):
    name, keys, bits = "awq", ("bits", "symmetric", *GROUPED_KEYS), (4, 8)
    calibrated = True


REGISTERED = (Awq(),)
