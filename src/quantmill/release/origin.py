"""What a release takes over from its source: the licence's files, and some keys of the card."""

import re
from pathlib import Path
from typing import Any

from quantmill.model import folder
from quantmill.records.lock import ModelPin
from quantmill.system import hub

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
    keys = folder.front_matter(card) if card else {}
    return {key: value for key, value in keys.items() if _KEYS.fullmatch(key)}, [path for path in found if path != card]
