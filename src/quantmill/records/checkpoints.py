"""These models hold the results of the jobs that make safetensors variants. Add fields only with a default."""

from typing import Annotated

from pydantic import Field

from quantmill.schema import Strict

_Bits = Annotated[int, Field(strict=False)]  # JSON's keys are strings.


class Layers(Strict):
    """These matrices get one precision together. Both mappings are keyed by the bits of that precision."""

    names: list[str]
    bytes: dict[_Bits, int]
    klds: dict[_Bits, float]


class SensitivityResult(Strict):
    layers: list[Layers]
    other_tensor_bytes: int
    other_bytes: int  # The headers and the small files take at most this much.
    parameters: int
    tokens: int


class Quantization(Strict):
    layout: str  # It is "compressed-tensors", "sinq" or "mlx".
    group_size: int | None
    symmetric: bool
    activations: bool
    predicted_kld: float | None = None  # Only an adaptive or an MLX variant has one.
    unseen: list[str] = []  # No calibration token reached these matrices and experts.
    notes: list[str] = []
    cache_scales: bool = False
    needs_loader: bool = False  # transformers then loads it only through `quantmill.loader`.


class Probe(Strict):
    """A probe holds logits from before the weights were saved, for every `stride`th token of the vocabulary."""

    tokens: list[int]
    stride: int
    logits: list[list[float]]


class ReloadResult(Strict):
    logit_error: float
    answer: str
