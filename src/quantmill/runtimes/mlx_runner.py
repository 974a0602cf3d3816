"""This module runs a few tokens through mlx-lm, which is optional and is imported only then."""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import numpy as np

from quantmill.errors import QuantmillError, one_line
from quantmill.runtimes.runtime import Logits

NOT_INSTALLED = "mlx-lm is not installed; run `pip install 'mlx-lm[cpu]'` in quantmill's environment"


def installed_version() -> str | None:
    """Return the version of mlx-lm, if MLX is installed too. On Linux, mlx-lm brings that only with an extra."""
    try:
        metadata.version("mlx")
        return metadata.version("mlx-lm")
    except metadata.PackageNotFoundError:
        return None


def logits(folder: Path, tokens: Sequence[int]) -> tuple[Logits, str]:
    """Load a folder as mlx-lm's commands do, and return its logits in float32 with the kind of device that ran it."""
    import mlx.core as mx
    import mlx_lm

    try:
        model, *_ = mlx_lm.load(str(folder))
        model.set_dtype(mx.float32)
        return np.array(model(mx.array([list(tokens)]))[0]), mx.default_device().type.name.upper()
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise QuantmillError(
            f"mlx-lm {installed_version()} cannot run it ({one_line(error)}); upgrade mlx-lm, or use a GGUF"
        ) from error
