"""This module names repositories and files on the Hub, and the tags by which llama.cpp and Ollama find a file."""

import re
from collections.abc import Mapping, Sequence

from quantmill.config.matrix import PINNED_TYPES
from quantmill.methods.stock import Stock
from quantmill.records.catalog import Entry
from quantmill.registry.method import GGUF

# llama.cpp does not take a file for a model if its name has one of these.
_NO_MODEL = ("imatrix", "mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")


def plain(name: str) -> str:
    return re.sub(r"[-.]{2,}", "-", re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)).strip("-._")


def repo(entry: Entry) -> str:
    """Name a variant's repository. Each method's GGUFs share one, as their tags would clash with another method's."""
    if entry.format != GGUF:
        return stem(entry)
    return plain(entry.model) + ("" if entry.method == Stock.name else f"-{entry.method}") + "-GGUF"


def stem(entry: Entry) -> str:
    return plain(f"{entry.model}-{entry.name}")


def resolves_to(tag: str, names: Sequence[str]) -> list[str]:
    """List the files that a tag matches. `llama-server -hf REPO:TAG` takes the first of them."""
    models = (name for name in names if not any(word in name for word in _NO_MODEL))
    firsts = (name for name in models if not re.search(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", name))
    return [name for name in firsts if re.search(f"{tag}[.-]", name, re.IGNORECASE)]


def tag(variant: str, files: Mapping[str, Sequence[str]]) -> str | None:
    """Return the GGUF type that ends a variant's name, if that leads to its file and to no other."""
    last = variant.rpartition("-")[2]
    every = [name for names in files.values() for name in names]
    return last if last in PINNED_TYPES and resolves_to(last, every) == [files[variant][0]] else None
