"""Each source gives a seeded sample of distinct documents, in memory that does not grow with it."""

import hashlib
import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from quantmill.config.corpora import DEFAULT_LENGTH, Corpus
from quantmill.corpus import builtin, conversations, dataset, documents, local
from quantmill.corpus.documents import Document

_PASSAGE_CHARS_PER_TOKEN = 6  # With this many, a passage fills a window in nearly any tokenizer.
_KEPT_CHARS_PER_TOKEN = 24
_STREAMED_PER_KEPT = 10
_LEAST_KEPT = 8
_PARAGRAPH_CHARS = 200  # Shorter lines recur by nature, and are not taken for duplicates.


def draw(
    corpus: Corpus, commits: Mapping[str, str], left_out: dict[int, Counter[str]]
) -> Iterator[tuple[int, Document]]:
    """Yield documents with the index of their source.

    By that index, `commits` pins Hub datasets, and `left_out` gets the counts of what a source holds that is not read.
    """
    length = corpus.length or DEFAULT_LENGTH
    passage_chars = length * _PASSAGE_CHARS_PER_TOKEN
    taken: set[bytes] = set()
    paragraphs: set[str] = set()
    for index, (source, quota) in enumerate(zip(corpus.sources, corpus.quotas(), strict=True)):
        budget_chars = quota * length * _KEPT_CHARS_PER_TOKEN
        if source.builtin == "generated" or not quota:
            continue
        unread = left_out.setdefault(index, Counter())
        if source.builtin:
            stream = builtin.read(source.builtin, source.split_name, passage_chars)
        elif source.dataset:
            enough_chars = budget_chars * _STREAMED_PER_KEPT
            stream = dataset.read(source, commits.get(str(index)), passage_chars, enough_chars, unread)
        else:
            stream = local.whole(source, passage_chars, unread)
        for rank, document in _lowest_ranked(stream, corpus.seed, budget_chars, max(quota, _LEAST_KEPT), taken):
            taken.add(rank)
            if "text" in document:
                document["text"] = _without_repeats(document["text"], paragraphs)
            yield index, document


def save(drawn: Iterable[tuple[int, Document]], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for index, document in drawn:
            print(json.dumps({"source": index, **document}, default=str), file=file)


def load(path: Path, source: int) -> Iterator[Document]:
    with path.open(encoding="utf-8") as file:
        yield from (document for document in map(json.loads, file) if document["source"] == source)


def _lowest_ranked(
    stream: Iterable[Document], seed: int, budget_chars: int, least_count: int, taken: set[bytes]
) -> list[tuple[bytes, Document]]:
    """Ranking by a seeded hash of the content shuffles and de-duplicates at once, whatever the order of the rows."""

    def cost(document: Document) -> int:
        """Return a document's size, capped so that long conversations do not crowd out the others."""
        return min(documents.size_chars(document), budget_chars // least_count + 1)

    kept: dict[bytes, Document] = {}
    highest_first: list[tuple[int, bytes]] = []
    held = 0
    for document in stream:
        rank = _rank(document, seed)
        if not rank or rank in kept or rank in taken:
            continue
        kept[rank] = document
        held += cost(document)
        heapq.heappush(highest_first, (-int.from_bytes(rank), rank))
        while held - cost(kept[highest_first[0][1]]) >= budget_chars:
            held -= cost(kept.pop(heapq.heappop(highest_first)[1]))
    return sorted(kept.items())


def _rank(document: Document, seed: int) -> bytes | None:
    """Hash a document's words, if it has any. Conversations with the same words may differ in reasoning or calls."""
    messages = document.get("messages", ())
    text = document.get("text", " ".join(f"{turn['role']}: {turn['content']}" for turn in messages))
    words = conversations.words_of(text)
    others = [(turn.get("reasoning_content"), turn.get("tool_calls")) for turn in messages]
    parts = f"{seed} {words}", json.dumps(others, default=str)
    return b"".join(hashlib.sha256(part.encode()).digest() for part in parts) if words else None


def _without_repeats(text: str, seen: set[str]) -> str:
    lines = []
    for line in text.splitlines(keepends=True):
        words = " ".join(line.split())
        if words not in seen:
            lines.append(line)
        if len(words) >= _PARAGRAPH_CHARS:
            seen.add(words)
    return "".join(lines)
