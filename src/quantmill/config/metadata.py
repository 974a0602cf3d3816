"""This module checks the keys that a model's `metadata` sets in the headers of its GGUFs."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

Value = str | bool | int | float | list[str] | None

TEMPLATE_KEY, AUTHOR_KEY = "tokenizer.chat_template", "general.quantized_by"
VOCABULARY = re.compile(r"tokenizer\.ggml\.(model|pre|tokens|scores|token_type|merges|precompiled_charsmap)")
_LAYOUT = re.compile(r"general\.(architecture|alignment|quantization_version)|split\..*")


def _check(values: Any) -> Any:
    for key, value in values.items() if isinstance(values, dict) else ():
        if isinstance(value, dict) or not re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)+", str(key)):
            raise ValueError(f'"{key}" is not a GGUF key; write it whole and in lower case, such as {AUTHOR_KEY}')
        if key == TEMPLATE_KEY:
            raise ValueError(f"{key} is set by the model's `chat_template`; name a file there")
        if VOCABULARY.fullmatch(key) or _LAYOUT.fullmatch(key):
            raise ValueError(f"{key} describes the tensors or the vocabulary, which a header cannot change; remove it")
        if key == "general.version" and isinstance(value, int | float):  # YAML has read 1.10 as 1.1.
            raise ValueError(f"{key} is text in a GGUF; put it in quotes")
        is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if not (is_texts or isinstance(value, str | int | float | None)):
            raise ValueError(
                f"{key} cannot hold {value}; give text in quotes, a number, true, false or a list of texts"
            )
    return values


Metadata = Annotated[dict[str, Value], BeforeValidator(_check)]
