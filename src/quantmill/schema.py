"""This module defines the base of every data model, and the canonical JSON that fingerprints are taken from."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, ConfigDict


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def canonical_json(value: Any) -> str:
    """Return JSON with sorted keys. A model leaves out its defaults, so that a new field changes no fingerprint."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=_without_defaults)


def _without_defaults(model: Strict) -> dict[str, Any]:
    return model.model_dump(exclude_defaults=True)


def fingerprint(value: Any) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()
