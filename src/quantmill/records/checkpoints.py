"""The results of the steps that make safetensors variants. Fields may be added with a default."""

from typing import Annotated

from pydantic import Field

from quantmill.schema import Strict

_Bits = Annotated[int, Field(strict=False)]  # JSON's keys are text


class Layers(Strict):
    """Matrices that get one precision. Both mappings are by its bits."""

    names: list[str]
    bytes: dict[_Bits, int]
    klds: dict[_Bits, float]


class SensitivityResult(Strict):
    layers: list[Layers]
    other_tensor_bytes: int
    other_bytes: int  # at most, of the headers and the small files
    parameters: int
    tokens: int


class Quantization(Strict):
    layout: str  # compressed-tensors or sinq
    group_size: int | None
    symmetric: bool
    activations: bool
    predicted_kld: float | None = None  # of an adaptive variant
    unseen: list[str] = []  # matrices and experts that no calibration token reached
    notes: list[str] = []


class Probe(Strict):
    """Logits from before the weights were saved, for every `stride`th token of the vocabulary."""

    tokens: list[int]
    stride: int
    logits: list[list[float]]


class ReloadResult(Strict):
    logit_error: float
    answer: str
