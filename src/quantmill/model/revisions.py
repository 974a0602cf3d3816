"""This module tells the changes to a model that need new files from those that need only new headers."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.model import file_selection, folder, trainer_faults
from quantmill.records.lock import ModelPin, RevisionHashes
from quantmill.records.results import WeightsResult
from quantmill.schema import fingerprint
from quantmill.system import hub

TEMPLATE_FILE = "chat_template.jinja"

_CARD, _GENERATION, _TOKENIZER = "README.md", "generation_config.json", "tokenizer_config.json"
_TOKEN_KEYS = ("eos_token", "pad_token", "eos_token_id", "pad_token_id")
_IDLE_KEYS = ("chat_template", "model_max_length", "padding_side", "transformers_version", "_name_or_path", "use_cache")


def holds_settings(name: str) -> bool:
    """Say whether a model's file has templates or settings in it, which a safetensors variant takes from its source."""
    return (is_header_only(name) and name != _CARD) or name in (_TOKENIZER, "special_tokens_map.json")


def is_header_only(name: str) -> bool:
    """Say whether nothing in a model's file can change a tensor, a logit or the tokens of a text."""
    return name in (_CARD, _GENERATION, TEMPLATE_FILE, "chat_template.json") or name.startswith(hub.NAMED_TEMPLATES)


def facets(pin: ModelPin) -> RevisionHashes:
    """Describe a revision from its small files and the hashes of its weights."""
    substance: dict[str, Any] = {name: pin.files[name].sha256 or pin.commit for name in pin.weight_files}
    if pin.is_gguf:
        return RevisionHashes(substance=fingerprint(substance), tokens="", notes="", templates={})
    small = [name for name in pin.files if name not in substance]
    place, tokens, notes = folder.locate(pin, small), dict[str, Any](), dict[str, Any]()
    has_code = any(name.endswith(".py") for name in small)
    for name in small:
        if name in ("config.json", _TOKENIZER, "special_tokens_map.json", _GENERATION):
            keys = {key: value for key, value in folder.read_json(place / name).items() if key not in _IDLE_KEYS}
            tokens[name] = {key: keys.pop(key) for key in _TOKEN_KEYS if key in keys}
            (notes if name == _GENERATION else substance)[name] = keys
        elif name == _CARD:
            with suppress(QuantmillError):  # The conversion warns of a card that cannot be read, and leaves it out.
                notes |= {key: text for key, text in folder.front_matter(place / name).items() if "license" in key}
        elif not is_header_only(name) and (has_code or file_selection.is_needed(name)):
            substance[name] = files.digests([place / name])[0]
    return RevisionHashes(
        substance=fingerprint(substance),
        tokens=fingerprint({name: keys for name, keys in tokens.items() if keys}),
        notes=fingerprint(notes),
        templates={name: hashlib.sha256(text.encode()).hexdigest() for name, text in templates(pin).items()},
    )


def templates(pin: ModelPin) -> dict[str, str]:
    """Return the chat templates of a model's folder by name, as a conversion finds them."""
    with folder.view(WeightsResult(pin=pin, trust_remote_code=False), "model", weights=False) as shown:
        config = folder.read_json(shown / _TOKENIZER) if (shown / _TOKENIZER).exists() else {}
        in_file = {"default": files.read_text(shown / TEMPLATE_FILE)} if (shown / TEMPLATE_FILE).exists() else {}
        return trainer_faults.named_templates(config.get("chat_template")) | in_file


def read_template(path: Path) -> str:
    """Read a chat template that the config names, and refuse one that could not render a conversation."""
    import jinja2  # It is slow to import, and most plans have no use for it.

    if files.suffix(path) == ".json":
        raise QuantmillError(f"{path} is JSON; save the template's own text in a file such as {TEMPLATE_FILE}")
    text = files.read_text(path)
    try:  # The `generation` tags are transformers' own.
        parsed = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", text)
        )
    except jinja2.TemplateSyntaxError as error:
        raise QuantmillError(f"{path} is not Jinja in line {error.lineno} ({error.message}); correct it") from error
    if not any(node.name == "messages" for node in parsed.find_all(jinja2.nodes.Name)):
        raise QuantmillError(f"{path} never reads `messages`, so it is no chat template; name one that does")
    return text
