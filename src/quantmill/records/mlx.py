"""These models hold the results of jobs on MLX variants. Add fields only with a default."""

from typing import Any

from quantmill.schema import Strict


class MlxSensitivityResult(Strict):
    """Only the plans of earlier releases have this result."""

    options: dict[str, Any]
    other_tensor_bytes: int
    other_bytes: int
    parameters: int


class MlxCheck(Strict):
    """This says whether mlx-lm loaded a variant, and how far its logits were from those before saving."""

    loaded: bool
    version: str | None = None  # This is mlx-lm's, if it is installed.
    device: str | None = None
    tokens: int = 0
    logit_error: float | None = None
    reason: str | None = None  # This says why the variant was not loaded.
