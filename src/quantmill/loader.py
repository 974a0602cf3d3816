"""`load(path)` gives the transformers model of any safetensors variant, also of those that only quantmill reads."""

from quantmill.runtimes.transformers.loading import load

__all__ = ["load"]
