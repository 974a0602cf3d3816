"""A token with `lstrip` or `rstrip` swallows the whitespace beside it in transformers, but not in llama.cpp."""

import re

from quantmill.model.tokenizer import StrippingToken

_SPACE = r"(?:\s|\\[nt])+"
_NEXT_TEXT = r"""\s*(?:[+~]\s*['"]|\}\})"""  # In Jinja, another string or the template's own text follows.


def without_swallowed_space(template: str, tokens: list[StrippingToken], eos: str) -> str:
    """Return a chat template without the literal whitespace that these tokens would swallow."""
    for token in tokens:
        text = re.escape(token.content)
        if token.rstrip:
            template = re.sub(rf"""({text}(?:['"]{_NEXT_TEXT})?){_SPACE}""", r"\1", template)
        if token.rstrip and token.content == eos:
            template = re.sub(rf"(\beos_token{_NEXT_TEXT}){_SPACE}", r"\1", template)
        if token.lstrip:
            template = re.sub(rf"{_SPACE}({text})", r"\1", template)
    return template
