"""This module opens the tokenizer and the chat template that a GGUF carries."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.library import Library, open_library


class GgufVocabulary:
    """This stands in for a transformers tokenizer, as far as `model.tokenizer.Tokenizer` uses one."""

    def __init__(self, library: Library) -> None:
        """Wrap a library that has already loaded the GGUF."""
        self._library = library
        self.bos_token_id, self.eos_token_id, self.context, self.chat_template = library.call("describe")

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> list[int]:
        return list(self._library.call("tokenize", text, add_special_tokens, not options.get("split_special_tokens")))

    def get_vocab(self) -> dict[str, int]:
        """Return only an entry with the highest token id, because callers need no more than the vocabulary's size."""
        return {"": self._library.call("controls")[1] - 1}

    @property
    def added_tokens_decoder(self) -> dict[int, str]:
        return {token: self.decode([token]) for token in self._library.call("controls")[0]}

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False, **_options: Any) -> str:
        return str(self._library.call("detokenize", list(tokens), not skip_special_tokens))

    def get_chat_template(self, tools: Any = None) -> str:
        return str((tools is not None and self._library.call("named_template", "tool_use")) or self.chat_template)

    def apply_chat_template(self, messages: Any, tokenize: bool, **options: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        ids = {"bos_token": self.bos_token_id, "eos_token": self.eos_token_id}
        options |= {name: self.decode([token]) for name, token in ids.items() if token is not None}
        return str(render_jinja_template([messages], **options)[0][0])


@contextmanager
def open_vocabulary(engine: Engine, model: Path) -> Iterator[GgufVocabulary]:
    """Open a GGUF's vocabulary without reading its weights."""
    with open_library(engine.layout) as library:
        library.call("load_vocabulary", str(model))
        yield GgufVocabulary(library)
