"""These models hold the results of the jobs that make safetensors variants. Add fields only with a default."""

from quantmill.schema import Strict

KEPT = "kept"  # This names the choice of leaving some layers unquantized.


class Layers(Strict):
    """These matrices get one precision together. Both mappings are keyed by the name of its type."""

    names: list[str]
    bytes: dict[str, int]
    klds: dict[str, float]


class SensitivityResult(Strict):
    layers: list[Layers]
    other_tensor_bytes: int
    other_bytes: int  # The headers and the small files take at most this much.
    parameters: int
    tokens: int | None = None  # Only the results of earlier releases have this.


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
