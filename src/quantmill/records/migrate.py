"""These functions turn the JSON of format 1 into today's. `workflow/migration.py` carries a project's results over."""

from typing import Any

_JSON = dict[str, Any]


def lock(stored: _JSON) -> _JSON:
    """Drop `methods`, with which a lock kept its project on the versions of the methods that it started with."""
    return {key: value for key, value in stored.items() if key != "methods"}


def plan(stored: _JSON) -> _JSON:
    """Make a variant's `fold` say whether it is folded. It was true unless it was turned off, whatever the method."""
    if stored.get("format_version") != 1:
        return stored
    for row in stored.get("rows", ()):
        variant = row.get("variant")
        if variant:
            variant["fold"] = _was_folded(variant)
    return stored


def _was_folded(variant: _JSON) -> bool:
    method, scheme = variant["method"], variant.get("scheme")
    if method == "tuned":
        return bool(variant["fold"])
    if method == "int8":
        return bool(scheme and scheme["activations"])
    is_folded_gguf = method in ("sinq", "asinq") and not scheme
    return is_folded_gguf or method in ("awq", "nvfp4", "mxfp4")
