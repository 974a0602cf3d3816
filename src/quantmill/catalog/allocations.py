"""This module exports the types of each tuned file as a list that llama-quantize reads."""

import re
from collections.abc import Mapping
from pathlib import Path

from quantmill import files, paths
from quantmill.config import type_lists
from quantmill.config.gguf_types import BLIND_SUBSTITUTES
from quantmill.config.type_lists import TypeRule
from quantmill.errors import QuantmillError
from quantmill.fit.advice import Offer
from quantmill.model.stored import EMBEDDINGS, HEAD
from quantmill.records.catalog import Catalog


def write(catalog: Catalog, offers: Mapping[str, Offer]) -> Catalog:
    """Write the lists in place of any earlier ones, and return the catalog with their paths."""
    files.remove(Path(paths.TYPE_LISTS))
    entries = []
    for entry in catalog.variants:
        if entry.tuning and not entry.padded_widths and entry.path and (offer := offers.get(entry.model)):
            path = Path(paths.TYPE_LISTS, entry.model, f"{entry.name}.txt")
            if not path.resolve().is_relative_to(Path(paths.TYPE_LISTS).resolve()):  # The records may be a stranger's.
                raise QuantmillError(f"the records have a path for the name of {entry.name}; do not use this catalog")
            files.write_text(path, _text(offer, entry.name))
            entries.append(
                entry.model_copy(update={"tuning": entry.tuning.model_copy(update={"type_list": str(path)})})
            )
        else:
            entries.append(entry)
    return catalog.model_copy(update={"variants": entries})


def _text(offer: Offer, variant: str) -> str:
    """List every matrix by its whole name. The embedding and the head get types that need no importance data."""
    own = offer.tensor_types[variant]  # A pruned file has no prediction layers.
    types = {
        tensor.name: own[tensor.name] for tensor in offer.outline.tensors if tensor.is_matrix and tensor.name in own
    }
    types |= {name: BLIND_SUBSTITUTES.get(types[name], types[name]) for name in (EMBEDDINGS, HEAD) if name in types}
    return type_lists.text_of(TypeRule(pattern=f"^{re.escape(name)}$", type=kind) for name, kind in types.items())
