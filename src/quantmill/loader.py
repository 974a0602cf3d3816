"""`load(path)` returns the transformers model of a safetensors variant, even in a layout that only quantmill reads."""

import os
from typing import Any

from quantmill.runtimes.transformers import whole_model

__all__ = ["load"]


def load(
    source: str | os.PathLike[str], *, dtype: Any = "auto", trust_remote_code: bool = False, packed: bool = True
) -> Any:
    """Load a folder or a Hub id, onto any visible GPUs.

    A folder's quantized weights stay `packed`, and each matrix or expert is unpacked for a moment whenever it is used.
    Without that, all are unpacked once, which takes the unquantized model's memory and writes text faster.
    """
    return whole_model.load(source, dtype=dtype, trust_remote_code=trust_remote_code, packed=packed)
