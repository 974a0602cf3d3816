"""This module names repositories and files on the Hub, and the tags by which llama.cpp and Ollama find a file."""

import re
from collections.abc import Mapping, Sequence

from quantmill import paths
from quantmill.config.gguf_types import with_recipes
from quantmill.config.matrix import PINNED_TYPES
from quantmill.config.methods import EXISTING, GGUF, MLX, STOCK
from quantmill.config.models import LONGEST_HUB_NAME, Publish
from quantmill.config.sizes import parse_bytes
from quantmill.errors import QuantmillError
from quantmill.records.catalog import Entry, Published
from quantmill.records.jobs import Row

KEYS = ("owner", "repositories", "shard_size")  # These keys of `publish` decide where a file goes.

# llama.cpp does not take a file for a model if its name has one of these.
_NO_MODEL = ("imatrix", "mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")


def plain(name: str) -> str:
    return re.sub(r"[-.]{2,}", "-", re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)).strip("-._")


def is_released(file: Row | Entry) -> bool:
    """Say whether a row is of the kind that a release has, which is one that quantmill has quantized."""
    return file.method not in (paths.REFERENCE_NAME, EXISTING)


def repo(file: Row | Entry, settings: Publish) -> str:
    """Name a variant's repository. By default each method's GGUFs have one, so that a bare type is a unique tag."""
    usual = "{model}-GGUF" if file.method == STOCK else "{model}-{method}-GGUF"
    by_method = file.format != MLX and settings.repositories.get(file.method)  # `tuned` stands for its GGUFs.
    chosen = by_method or settings.repositories.get(file.format)
    name = chosen or (usual if file.format == GGUF else "{model}-{variant}")
    return plain(name.format(model=plain(file.model), method=file.method, variant=file.name))


def stem(file: Row | Entry) -> str:
    return plain(f"{file.model}-{file.name}")


def check(rows: Sequence[Row], settings: Publish) -> None:
    """Refuse names that the Hub would not take, or that would put two things in one place."""
    owners = {settings.catalog.casefold(): "publish.catalog"}
    for row in filter(is_released, rows):
        if len(name := repo(row, settings)) > LONGEST_HUB_NAME or not plain(row.model):
            raise QuantmillError(f"{name} cannot be a name on the Hub; give {row.model} a short `name` in ASCII")
        title = f"{row.model} {row.name}"
        claims = {name: f"the GGUFs of {row.model}" if row.format == GGUF else title, f"{name}/{stem(row)}": title}
        for claimed, owner in claims.items():
            if (other := owners.setdefault(claimed.casefold(), owner)) != owner:
                raise QuantmillError(f"{owner} and {other} would both be {claimed} on the Hub; rename one")


def place(entry: Entry, settings: Publish) -> Published | None:
    """Say where the release puts a row's file, if it has that file."""
    if not is_released(entry) or entry.rejected or entry.status != "ok":
        return None
    is_one_file = entry.format == GGUF and (entry.bytes or 0) <= parse_bytes(settings.shard_size)
    path = f"{stem(entry)}.gguf" if is_one_file else None
    return Published(repository=f"{settings.owner}/{repo(entry, settings)}", path=path)


def projector(model: str, kind: str) -> str:
    return f"mmproj-{plain(model)}-{kind}.gguf"


def resolves_to(tag: str, names: Sequence[str]) -> list[str]:
    """List the files that a tag matches. `llama-server -hf REPO:TAG` takes the first of them."""
    models = (name for name in names if not any(word in name for word in _NO_MODEL))
    firsts = (name for name in models if not re.search(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", name))
    return [name for name in firsts if re.search(f"{tag}[.-]", name, re.IGNORECASE)]


def tag(variant: str, files: Mapping[str, Sequence[str]]) -> str | None:
    """Return the GGUF type that ends a variant's name, if that leads to its file and to no other."""
    last = variant.rpartition("-")[2]
    every = [name for names in files.values() for name in names]
    return last if last in with_recipes(PINNED_TYPES) and resolves_to(last, every) == [files[variant][0]] else None


def long_tag(variant: str, files: Mapping[str, Sequence[str]]) -> str | None:
    """Return a tag for llama.cpp alone, which takes any part of a file's name that leads to no other file."""
    every, first = [name for names in files.values() for name in names], files[variant][0]
    tags = (plain(variant), first.removesuffix(".gguf"))
    return next((word for word in tags if resolves_to(word, every) == [first]), None)
