"""This module wraps a model's own tokenizer and chat template."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from quantmill.errors import QuantmillError, one_line
from quantmill.model import folder
from quantmill.records.results import WeightsResult

Messages = Sequence[Mapping[str, Any]]

# Some templates print today's date, which would make a corpus depend on the day it was built.
# transformers passes only data to a template, so the function that they call is replaced with a macro.
_DATE_CODES = "".join(
    f"|replace('%{code}', '{datetime(2026, 1, 1):%{code}}')" for code in ("-d", "-m", *"aAbBdeFHIjmMpSTyY")
)
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE_CODES + " }}{% endmacro %}{{ '' }}"
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_EXCHANGE = (("user", "What is six times seven?"), ("assistant", "Forty-two"), ("user", "Thanks a lot"))
_SPACE = r"(?:\s|\\[nt])+"
_NEXT_TEXT = r"""\s*(?:[+~]\s*['"]|\}\})"""  # In Jinja, another string or the template's own text follows.


class RejectedConversationError(QuantmillError):
    pass


class StrippingToken(NamedTuple):
    """In transformers, this token swallows the whitespace to its left, to its right, or both."""

    content: str
    lstrip: bool
    rstrip: bool


class Tokenizer:
    """This encodes text and conversations. `bos` is the token that the model puts before any text, if it has one."""

    def __init__(self, tokenizer: Any, stops: Sequence[int] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        whole, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        self.bos: int | None = whole[0] if whole[0] != bare[0] else None
        self._appends_eos = whole[-1] == tokenizer.eos_token_id != bare[-1]  # Fine-tuning leaves this on.
        self.has_template = bool(tokenizer.chat_template)
        self.declared_bos: int | None = tokenizer.bos_token_id
        self.context: int = getattr(tokenizer, "context", 0)  # Only a GGUF's tokenizer knows this.
        self.eos: int | None = tokenizer.eos_token_id

    def with_template(self, template: str | None) -> "Tokenizer":
        """Use this chat template from now on, if one is given."""
        if template:
            self._tokenizer.chat_template, self.has_template = template, True
        return self

    @property
    def template(self) -> str | None:
        with suppress(ValueError):  # It has several templates, of which none is the default.
            if self.has_template:
                return str(self._tokenizer.get_chat_template())
        return None

    @property
    def template_sha256(self) -> str | None:
        return hashlib.sha256(self.template.encode()).hexdigest() if self.template else None

    @cached_property
    def size(self) -> int:
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def encode(self, text: str, *, special: bool) -> list[int]:
        """Return the tokens of a text. With `special`, BOS is added unless the text starts with it."""
        added = special and not (self.bos is not None and text.startswith(self.decode([self.bos]).strip()))
        if added:
            return self.with_special(text)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def with_special(self, text: str) -> list[int]:
        tokens = list(self._tokenizer.encode(text, verbose=False))
        return tokens[:-1] if self._appends_eos else tokens

    def text(self, text: str) -> list[int]:
        """Return the tokens of plain text, in which something that looks like a special token is just text."""
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))

    def render(
        self,
        messages: Messages,
        *,
        tools: Any = None,
        prompt: bool = False,
        template: str | None = None,
        **options: Any,
    ) -> str:
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=_FIXED_DATE + (template or self._tokenizer.get_chat_template(tools=tools)),
                **options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RejectedConversationError(one_line(error)) from error
        return rendered

    def render_all(self, messages: Messages, *, tools: Any = None, prompt: bool = False) -> str:
        """Render a conversation, and reject it if the template passes over a role that it does not know, as many do."""
        rendered = self.render(messages, tools=tools, prompt=prompt)
        for turn in messages:
            if turn["role"] not in _USUAL_ROLES and turn["content"].strip() not in rendered:
                raise RejectedConversationError(f'it drops turns of the role "{turn["role"]}"')
        return rendered

    def conversation(self, messages: Messages, *, tools: Any = None, prompt: bool = False) -> list[int]:
        return self.without_bos(self.encode(self.render_all(messages, tools=tools, prompt=prompt), special=False))

    def without_bos(self, tokens: Sequence[int]) -> list[int]:
        return list(dropwhile(lambda token: token == self.bos, tokens))

    def template_tokens(self) -> list[list[int]]:
        """Return the tokens of nearly empty conversations, which are the default system prompt and the markers."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
        try:
            return [self.conversation(turns), self.conversation(turns[:1], prompt=True)] if self.has_template else []
        except RejectedConversationError:
            return []

    def turn_ends(self) -> list[int]:
        """Return the special tokens that follow an answer. Generation must stop at one of them."""
        turns = [{"role": role, "content": content} for role, content in _EXCHANGE]
        try:
            last, inner = (self.render(turns[:count]) for count in (2, 3)) if self.has_template else ("", "")
        except RejectedConversationError:
            return []
        special = {token for token, text in self.added_tokens().items() if text.strip() and token != self.bos}
        final, middle = (
            [token for token in self.encode(closing, special=False) if token in special]
            for closing in (
                text.partition(turns[1]["content"])[2].partition(turns[2]["content"])[0] for text in (last, inner)
            )
        )
        # Some templates close the last answer in another way than the others, and some only open the next turn.
        common = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(final, middle, strict=False))]
        return common or final or middle[:1]

    def stop_tokens(self) -> list[int]:
        """Return the tokens at which the model's settings end generation.

        Settings that name no special token are left from another vocabulary, and would end an answer at a mere word.
        """
        if not self.added_tokens().keys() & set(self._stops):
            return []
        return [token for token in dict.fromkeys(self._stops) if token < self.size]

    def stripping_tokens(self) -> list[StrippingToken]:
        added = self._tokenizer.added_tokens_decoder.values()  # A GGUF's are plain texts.
        stripping = (token for token in added if not isinstance(token, str) and (token.lstrip or token.rstrip))
        return [StrippingToken(token.content, token.lstrip, token.rstrip) for token in stripping]

    def sample_chat(self, template: str | None = None) -> str:
        """Return the prompt of a short conversation, or nothing if the template refuses it."""
        turns = [{"role": role, "content": content} for role, content in _EXCHANGE]
        try:
            return self.render(turns, prompt=True, template=template)
        except RejectedConversationError:
            return ""

    def added_tokens(self) -> dict[int, str]:
        return {token: str(added) for token, added in self._tokenizer.added_tokens_decoder.items()}

    def decode(self, tokens: Sequence[int], *, special: bool = True) -> str:
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(tokens), **options))


def load(model: WeightsResult, name: str) -> Tokenizer:
    from transformers import AutoTokenizer

    with folder.view(model, name, weights=False) as files:
        try:
            loaded = AutoTokenizer.from_pretrained(files, trust_remote_code=model.trust_remote_code)
            return Tokenizer(loaded, folder.stop_tokens(files))
        except Exception as error:  # The tokenizers library raises a plain Exception.
            raise QuantmillError(
                f"transformers cannot load the tokenizer of {name} ({one_line(error)}); "
                f"{folder.remote_code_advice(model)}"
            ) from error


def without_swallowed_space(template: str, tokens: list[StrippingToken], eos: str) -> str:
    """Return a chat template without the literal whitespace that these tokens swallow in transformers."""
    for token in tokens:
        text = re.escape(token.content)
        if token.rstrip:
            template = re.sub(rf"""({text}(?:['"]{_NEXT_TEXT})?){_SPACE}""", r"\1", template)
        if token.rstrip and token.content == eos:
            template = re.sub(rf"(\beos_token{_NEXT_TEXT}){_SPACE}", r"\1", template)
        if token.lstrip:
            template = re.sub(rf"{_SPACE}({text})", r"\1", template)
    return template
