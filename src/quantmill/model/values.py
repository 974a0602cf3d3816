"""This module reads the values of a GGUF's unquantized tensors into torch."""

import torch

from quantmill.model.stored import StoredTensor

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_rows(tensor: StoredTensor, first_row: int, rows: int, device: torch.device | str) -> torch.Tensor:
    """Return some rows of an unquantized tensor in float32."""
    values = torch.frombuffer(tensor.read_bytes(first_row, rows), dtype=FLOATS[tensor.kind])
    return values.view(rows, -1).to(device).float()
