"""`load(path)` returns the transformers model of a safetensors variant, even in a layout that only quantmill reads."""

from quantmill.runtimes.transformers.whole_model import load

__all__ = ["load"]
