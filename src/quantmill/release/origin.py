"""A release takes over its source's licence files, some keys of its card, and its privacy and gating."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors

from quantmill.config.fields import as_list
from quantmill.errors import QuantmillError
from quantmill.model import folder
from quantmill.records.jobs import Manifest
from quantmill.records.lock import ModelPin
from quantmill.release import transfer
from quantmill.system import hub, hub_errors

_CARD = "README.md"
_WANTED = re.compile(r"README\.md|(?i:(licen[cs]e|notice|use_policy|usage_policy)[\w-]*(\.md|\.txt)?)")
_KEYS = re.compile(r"license(_name|_link)?|language|pipeline_tag|extra_gated_\w+")


def read(manifest: Manifest, model: str) -> tuple[dict[str, Any], dict[str, Path]]:
    """Return the keys that are taken over from the source's card, and its licence files by their names in a release.

    An adapter's terms come on top of those of its base.
    """
    keys, licences = _terms(manifest.edits[model].source)
    if adapter := manifest.adapters.get(model):
        own_keys, own = _terms(adapter)
        keys = {k: value for k, value in keys.items() if not ("license" in own_keys and k.startswith("license"))}
        keys, licences = keys | own_keys, {"BASE-" * (name in own) + name: at for name, at in licences.items()} | own
    return keys, licences


def _terms(pin: ModelPin) -> tuple[dict[str, Any], dict[str, Path]]:
    if pin.commit:
        found = hub.files_named(pin, _WANTED)
    else:  # The files beside a lone GGUF need not be about it.
        inside = [] if pin.is_gguf else sorted(Path(pin.source).expanduser().iterdir())
        found = [path for path in inside if _WANTED.fullmatch(path.name) and path.is_file()]
    card = next((path for path in found if path.name == _CARD), None)
    keys = folder.front_matter(card) if card else {}
    for key in (key for key in keys if key.startswith("extra_gated_")):  # Every value was read as text.
        keys[key] = {"true": True, "false": False}.get(str(keys[key]).lower(), keys[key])
    licences = {path.name: path for path in found if path != card}
    return {key: value for key, value in keys.items() if _KEYS.fullmatch(key)}, licences


def is_private(manifest: Manifest, model: str) -> bool:
    """Say whether a model's source or its adapter is local, or is hidden from strangers on the Hub."""
    for pin in _pins(manifest, model):
        with _asking(pin.source, "private"):
            if not pin.commit or transfer.is_hidden(pin.source):
                return True
    return False


def gating(manifest: Manifest, model: str, card_keys: Collection[str]) -> transfer.Gate:
    """Return the strictest approval that a model's source and its adapter need, or False if both are open to all."""
    asked = [_gating(pin, card_keys) for pin in _pins(manifest, model)]
    return "manual" if "manual" in asked else "auto" if "auto" in asked else False


def _pins(manifest: Manifest, model: str) -> list[ModelPin]:
    return [pin for pin in (manifest.pins[model], manifest.adapters.get(model)) if pin]


def _gating(pin: ModelPin, card_keys: Collection[str]) -> transfer.Gate:
    """Return the approval that one source needs.

    Gating is a setting of the source's repository, so the Hub is asked. Terms in the source's card also count. A local
    folder does not say how its publisher approves requests, so its terms and its base's get the stricter kind.
    """
    if not pin.commit:
        return "manual" if _has_terms(card_keys) or _is_gated_base(pin.source, set()) else False
    with _asking(pin.source, "gated"):
        return hub.gating(pin.source) or ("auto" if _has_terms(card_keys) else False)


def _has_terms(card_keys: Collection[str]) -> bool:
    return any(key.startswith("extra_gated_") for key in card_keys)


def _is_gated_base(source: str, visited: set[Path]) -> bool:
    """Say whether a model is gated. A local folder is followed to the models that it says it was trained from."""
    place = Path(source).expanduser().resolve()
    if not place.is_dir():
        # Anyone can see that a repository is gated, so a name that the Hub does not know is not of a gated one.
        with _asking(source, "gated"), suppress(errors.RepositoryNotFoundError, errors.HFValidationError):
            return not place.exists() and bool(hub.gating(source))
        return False
    if place in visited:
        return False
    visited.add(place)
    card = folder.front_matter(place / _CARD) if (place / _CARD).is_file() else {}
    config = folder.read_json(place / "config.json") if (place / "config.json").is_file() else {}
    bases = [*as_list(card.get("base_model") or []), config.get("_name_or_path")]
    return _has_terms(card) or any(
        _is_gated_base(_repo_of(base), visited) for base in bases if base and isinstance(base, str)
    )


def _repo_of(base: str) -> str:
    """Return the Hub id that a trainer meant by an address or by a folder of the Hugging Face cache."""
    cached = re.search(r"models--([^/]+?)--([^/]+)/snapshots/", base)
    return f"{cached[1]}/{cached[2]}" if cached else base.removeprefix("https://huggingface.co/")


@contextmanager
def _asking(source: str, quality: str) -> Iterator[None]:
    try:
        with hub_errors.fetching(source, "main"):
            yield
    except QuantmillError as error:
        raise QuantmillError(
            f"nothing is published until it is known whether {source} is {quality}: {error}"
        ) from error
