"""llama-quantize's recipes say which tensors of a GGUF can be quantized, and which type a stock file gives each."""

from collections.abc import Sequence
from pathlib import Path

from quantmill.config import gguf_types
from quantmill.errors import QuantmillError
from quantmill.model.stored import StoredTensor
from quantmill.runtimes.llamacpp import tools
from quantmill.runtimes.llamacpp.engine import Engine


def recipe_types(engine: Engine, reference: Path, tensors: Sequence[StoredTensor], kind: str) -> dict[str, str]:
    recipe = tools.recipe(engine, reference, kind)
    if missing := [tensor.name for tensor in tensors if tensor.name not in recipe]:
        raise QuantmillError(f"engine: `llama-quantize --dry-run` gave no type for {missing[0]}; use another version")
    return recipe


def quantized_names(engine: Engine, reference: Path, tensors: Sequence[StoredTensor]) -> set[str]:
    """Name the tensors that llama.cpp can compute with in a quantized type: those that it would quantize itself."""
    recipe = recipe_types(engine, reference, tensors, "Q4_K_M")
    return {
        t.name for t in tensors if t.kind in gguf_types.FLOAT_TYPES and recipe[t.name] not in gguf_types.FLOAT_TYPES
    }
