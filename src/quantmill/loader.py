"""`load(path)` gives the transformers model of any safetensors variant, also of those that only quantmill reads."""

from quantmill.model.loading import load

__all__ = ["load"]
