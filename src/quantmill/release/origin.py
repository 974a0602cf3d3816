"""What a release takes over from its source: the licence's files, and some keys of the card."""

import re
from pathlib import Path
from typing import Any

import yaml

from quantmill import decoding, hub
from quantmill.errors import QuantmillError
from quantmill.lock import ModelPin

_CARD = "README.md"
_WANTED = re.compile(r"README\.md|(?i:(licen[cs]e|notice|use_policy|usage_policy)[\w-]*(\.md|\.txt)?)")
_KEYS = re.compile(r"license(_name|_link)?|language|pipeline_tag|extra_gated_\w+")


def read(pin: ModelPin) -> tuple[dict[str, Any], list[Path]]:
    if pin.commit:
        found = hub.files_named(pin, _WANTED)
    else:  # what lies beside a lone GGUF need not be about it
        inside = [] if pin.is_gguf else sorted(Path(pin.source).expanduser().iterdir())
        found = [path for path in inside if _WANTED.fullmatch(path.name) and path.is_file()]
    card = next((path for path in found if path.name == _CARD), None)
    return _front_matter(card) if card else {}, [path for path in found if path != card]


def _front_matter(card: Path) -> dict[str, Any]:
    with decoding.open_text(card) as file:
        block = re.match(r"\s*---\n(.*?)\n---\s*$", file.read(), re.DOTALL | re.MULTILINE)
    try:
        keys = yaml.load(block[1], yaml.BaseLoader) if block else None  # to which the language `no` is no boolean
    except yaml.YAMLError as error:
        raise QuantmillError(
            f"the front matter of {card} is not YAML, so its licence is unknown; correct it"
        ) from error
    return {key: value for key, value in keys.items() if _KEYS.fullmatch(key)} if isinstance(keys, dict) else {}
