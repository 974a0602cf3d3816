"""`quantmill plan` shows how each source of a corpus is read, so that a wrong field is seen before a run."""

import time
from collections import Counter
from collections.abc import Iterable

from quantmill.config.corpora import Corpus, CorpusSource
from quantmill.corpus import dataset, local
from quantmill.corpus.documents import Document
from quantmill.records.jobs import Spec

_MOST_ROWS, _MOST_SECONDS = 20_000, 1.0
_PASSAGE_CHARS, _SHOWN_CHARS, _SHOWN_FIELDS = 3072, 80, 4


def describe(jobs: Iterable[Spec]) -> str:
    """Describe the sources of the corpora that these jobs draw. A source that cannot be read raises its error."""
    lines = ["Sources:"]
    for job in (job for job in jobs if job.step == "documents"):
        for index, source in enumerate(Corpus.model_validate(job.settings["corpus"]).sources):
            if source.builtin:
                continue
            lines.append(f"- {job.key['corpus']}: {source.label}")
            if str(index) in job.settings["commits"]:
                lines.append("    It is on the Hub, and is not read before the run.")
            else:
                lines += [f"    {line}" for line in _summary(source)]
    return "\n".join(map(_inert, lines)) + "\n\n" if lines[1:] else ""


def _summary(source: CorpusSource) -> list[str]:
    found = local.scan(source, _PASSAGE_CHARS) if source.path else local.from_rows(dataset.rows(source, None), source)
    counts: Counter[str] = Counter()
    left_out: Counter[str] = Counter()
    fields: dict[str, None] = {}
    first, deadline, rest = None, 0.0, ""
    for field, document, lacking in found:
        deadline = deadline or time.monotonic() + _MOST_SECONDS  # Importing a format's library does not count.
        if counts.total() >= _MOST_ROWS or time.monotonic() > deadline:
            rest = " Only the start was read."
            break
        left_out.update(lacking)
        if field is None and lacking:  # This is a binary file.
            continue
        kept = document is not None and bool(document.get("text", "a conversation").strip())
        counts["left out" if not kept else "passage" if field is None else "row"] += 1
        if kept:
            first = first or document
            fields["none, as it is plain text" if field is None else field] = None
    read = (
        " and ".join(f"{n:,} {unit}{'s' * (n > 1)}" for unit in ("row", "passage") if (n := counts[unit])) or "0 rows"
    )
    return [
        f"Field: {'; '.join(name[:_SHOWN_CHARS] for name in [*fields][:_SHOWN_FIELDS])}",
        f"Taken: {read}, with {counts['left out']:,} left out as empty or shorter than min_chars.{rest}",
        f"First: {_start(first) if first else 'none yet'}",
        *([f"Not read: {local.listing(left_out)}"] if left_out else []),
    ]


def _start(document: Document) -> str:
    turns = (f"[{turn['role']}] {turn['content'][:_SHOWN_CHARS]}" for turn in document.get("messages", ()))
    text: str = document.get("text", " ".join(turns)).strip()
    return text[:_SHOWN_CHARS] + "..." * (len(text) > _SHOWN_CHARS)


def _inert(text: str) -> str:
    """Spell out each character that a terminal would obey or hide, such as an escape or a change of direction."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
