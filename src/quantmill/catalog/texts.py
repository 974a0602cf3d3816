"""This module says which texts a model's files were measured and calibrated on, and how much of each there was."""

from collections.abc import Sequence

from quantmill.records.catalog import CorpusEntry, Entry, ModelEntry

_BUILTIN = {
    "builtin generated": "text that the model wrote itself",
    "builtin code": "code of Python's standard library",
    "builtin docs": "documentation of Python's standard library",
    "builtin prose": "passages that another model wrote",
}


def measured(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(corpus for entry in entries for corpus in entry.divergence))


def averaged(entries: Sequence[Entry]) -> list[str]:
    """List the sets that a mean is taken over. One that a calibration saw counts only if there is no other."""
    seen = {corpus for entry in entries for corpus in entry.seen_corpora}
    return [corpus for corpus in measured(entries) if corpus not in seen] or measured(entries)


def sources(corpus: CorpusEntry) -> str:
    """Name a corpus's sources, with their shares of its windows if there are several."""
    windows: dict[str, int] = {}
    for share in (share for share in corpus.sources if share.windows):
        name = next((words for label, words in _BUILTIN.items() if share.source.startswith(label)), share.source)
        windows[name] = windows.get(name, 0) + share.windows
    if len(windows) == 1:
        return next(iter(windows))
    return ", ".join(f"{count / sum(windows.values()):.0%} {name}" for name, count in windows.items())


def amount(entries: Sequence[Entry], corpora: Sequence[str]) -> str:
    """Say how much was scored of these sets together, as in "8,192 scored tokens in 16 documents"."""
    found = [next(entry.divergence[corpus] for entry in entries if corpus in entry.divergence) for corpus in corpora]
    words = f"{sum(each.tokens for each in found):,} scored tokens"
    if not all(each.documents for each in found):
        return words
    documents = sum(each.documents or 0 for each in found)
    return f"{words} in {documents:,} document{'s' * (documents > 1)}"


def describe(model: ModelEntry, entries: Sequence[Entry], corpus: str) -> str:
    """Say what an evaluation set is, and how much of it was scored."""
    words = amount(entries, [corpus])
    if built := model.corpora.get(corpus):
        words += f", from {sources(built)}" + ", on the assistant's replies only" * (built.score == "replies")
    if any(corpus in entry.seen_corpora for entry in entries):
        words += ". Calibration saw some of this text, so it proves nothing for the files that used it"
    return f"{words}."
