"""`--data` gives `make` and `score` the user's own text, as corpora of their project."""

import argparse
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

from quantmill.cli.draft import DraftConfig, free_name
from quantmill.config.corpora import CorpusSource
from quantmill.corpus import local
from quantmill.errors import QuantmillError

_NAME = "own"  # Rows are named after their corpora and may be published, so no name comes from the user's file.
_PASSAGE_CHARS, _FEW_DOCUMENTS = 3072, 500

Source = dict[str, str]


def source_of(arguments: argparse.Namespace) -> Source | None:
    """Return the corpus source that the flags name. Its path is absolute, as the project is in another folder."""
    if arguments.data is None:
        if arguments.field:
            raise QuantmillError("--field names a column of your own text; add that with --data PATH")
        return None
    if not arguments.data.strip():
        raise QuantmillError("--data is empty; name a file or a folder")
    local.paths_of(arguments.data)
    field = {"field": arguments.field} if arguments.field else {}
    return {"path": str(Path(arguments.data).expanduser().absolute()), **field}


def add_calibration(draft: DraftConfig, source: Source, size: dict[str, int]) -> str:
    """Calibrate on one split, mixed with general text, and evaluate on the other. Return the calibration's name."""
    for split in ("train", "test") if _is_short(source) else ():
        if not any(local.whole(CorpusSource.model_validate(source | {"split": split}), _PASSAGE_CHARS, Counter())):
            raise QuantmillError(
                f"--data: {source['path']} has too few documents to calibrate on some and evaluate on the others; "
                "give at least 20 conversations, or some pages of text"
            )
    name = _add(draft, _NAME, {"sources": [source | {"split": "train"}, {"builtin": "mix"}], **size})
    add_evaluation(draft, source | {"split": "test"}, f"{name}-test")
    return name


def add_evaluation(draft: DraftConfig, source: Source, name: str = f"{_NAME}-all", *, alone: bool = False) -> None:
    """Score this text, beside the project's other evaluation sets or `alone`. Of a chat, the replies are scored."""
    documents = local.read(CorpusSource.model_validate(source), _PASSAGE_CHARS)
    has_replies = any(turn["role"] == "assistant" for document in documents for turn in document.get("messages", ()))
    name = _add(draft, name, {"sources": [source], "score": "replies" if has_replies else "all"})
    others = [] if alone else draft.config().evaluate.divergence
    if name not in others:
        draft.set("evaluate.divergence", [*others, name])


def _is_short(source: Source) -> bool:
    documents = local.read(CorpusSource.model_validate(source), _PASSAGE_CHARS)
    return not any(itertools.islice(documents, _FEW_DOCUMENTS, None))


def _add(draft: DraftConfig, name: str, corpus: dict[str, Any]) -> str:
    """Add a corpus, unless the project has one that starts with the same source. The user may have edited that."""
    known, first = draft.config().corpora, CorpusSource.model_validate(corpus["sources"][0])
    keys = {"path", "split", "field"}
    for other, found in known.items():
        if found.sources[0].model_dump(include=keys) == first.model_dump(include=keys):
            return other
    name = free_name(name, known)
    draft.set(f"corpora.{name}", corpus)
    return name
