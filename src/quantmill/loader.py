"""`load(path)` returns the transformers model of a safetensors variant, even in a layout that only quantmill reads."""

from quantmill.runtimes.transformers.loading import load

__all__ = ["load"]
