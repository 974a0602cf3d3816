"""This module draws a seeded sample of distinct documents from each source, in memory that does not grow with it."""

import hashlib
import heapq
import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from quantmill.config.models import DEFAULT_LENGTH, Corpus
from quantmill.corpus import builtin, dataset, documents, local
from quantmill.corpus.documents import Document

_PASSAGE_CHARS_PER_TOKEN = 6  # With this many, a passage fills a window in nearly any tokenizer.
_KEPT_CHARS_PER_TOKEN = 24
_STREAMED_PER_KEPT = 10
_PARAGRAPH_CHARS = 200  # Shorter lines recur by nature, and are not taken for duplicates.


def draw(corpus: Corpus, commits: Mapping[str, str]) -> Iterator[tuple[int, Document]]:
    """Yield documents with the index of their source. `commits` pins Hub datasets, by that index."""
    length = corpus.length or DEFAULT_LENGTH
    passage_chars = length * _PASSAGE_CHARS_PER_TOKEN
    taken: set[bytes] = set()
    paragraphs: set[str] = set()
    for index, (source, quota) in enumerate(zip(corpus.sources, corpus.quotas(), strict=True)):
        budget_chars = quota * length * _KEPT_CHARS_PER_TOKEN
        if source.builtin == "generated" or not quota:
            continue
        if source.builtin:
            stream = builtin.read(source.builtin, source.split, passage_chars)
        elif source.dataset:
            stream = dataset.read(source, commits.get(str(index)), passage_chars, budget_chars * _STREAMED_PER_KEPT)
        else:
            stream = local.read(source, passage_chars)
        for rank, document in _lowest_ranked(stream, corpus.seed, budget_chars, taken):
            taken.add(rank)
            yield index, {"text": _without_repeats(document["text"], paragraphs)} if "text" in document else document


def save(drawn: Iterable[tuple[int, Document]], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for index, document in drawn:
            print(json.dumps({"source": index, **document}, default=str), file=file)


def load(path: Path, source: int) -> Iterator[Document]:
    with path.open(encoding="utf-8") as file:
        yield from (document for document in map(json.loads, file) if document["source"] == source)


def _lowest_ranked(
    stream: Iterable[Document], seed: int, budget_chars: int, taken: set[bytes]
) -> list[tuple[bytes, Document]]:
    """Ranking by a seeded hash of the content shuffles and de-duplicates at once, whatever the order of the rows."""
    kept: dict[bytes, Document] = {}
    highest_first: list[tuple[int, bytes]] = []
    held = 0
    for document in stream:
        turns = [f"{turn['role']}: {turn['content']}" for turn in document.get("messages", ())]
        words = " ".join(document.get("text", " ".join(turns)).split())
        rank = hashlib.sha256(f"{seed} {unicodedata.normalize('NFC', words)}".encode()).digest()
        if not words or rank in kept or rank in taken:
            continue
        kept[rank] = document
        held += _cost(document, budget_chars)
        heapq.heappush(highest_first, (-int.from_bytes(rank), rank))
        while held - _cost(kept[highest_first[0][1]], budget_chars) >= budget_chars:
            held -= _cost(kept.pop(heapq.heappop(highest_first)[1]), budget_chars)
    return sorted(kept.items())


def _cost(document: Document, budget_chars: int) -> int:
    """Return a document's size, capped so that one huge conversation does not crowd out all the others."""
    return min(documents.size_chars(document), budget_chars // 8 + 1)


def _without_repeats(text: str, seen: set[str]) -> str:
    lines = []
    for line in text.splitlines(keepends=True):
        words = " ".join(line.split())
        if words not in seen:
            lines.append(line)
        if len(words) >= _PARAGRAPH_CHARS:
            seen.add(words)
    return "".join(lines)
