"""These models hold the results of the jobs that make and check MLX variants. Add fields only with a default."""

from quantmill.schema import Strict


class Option(Strict):
    bits: int
    group_size: int
    bytes: int
    kld: float  # This is predicted.


class MlxSensitivityResult(Strict):
    options: dict[str, list[Option]]  # The keys are the names of the parameters to quantize.
    other_tensor_bytes: int
    other_bytes: int  # The headers and the small files take at most this much.
    parameters: int


class MlxCheck(Strict):
    """This says whether mlx-lm loaded a variant, and how far its logits were from those before saving."""

    loaded: bool
    version: str | None = None  # This is mlx-lm's, if it is installed.
    device: str | None = None
    tokens: int = 0
    logit_error: float | None = None
    reason: str | None = None  # This says why the variant was not loaded.
