"""This module makes a card's case: how its tuned files compare with the baseline and the rivals, and on what text."""

from collections.abc import Sequence

from quantmill import text
from quantmill.catalog import quality, texts
from quantmill.evaluate import comparison
from quantmill.records.catalog import Entry, ModelEntry

_MOST_OPPONENTS = 3  # The card's measurements have any further rivals.


def sentence(tuned: Entry, entries: Sequence[Entry]) -> str:
    """Return the card's opening paragraph, which is the file's result against the baseline."""
    if tuned.divergence and not comparison.unseen_corpora([tuned]):
        return "These files were measured only on text that their calibration saw, so this card makes no comparison."
    found = next(iter(quality.comparisons(tuned, entries)), None)
    if found is None:
        return "No stock file was measured beside these, so this card makes no comparison."
    worse = f", but worse on {', '.join(quality.losses(found))}" if quality.losses(found) else ""
    headline = f"{tuned.name} ({text.size(tuned.bytes)}): {quality.headline(found)}{worse}."
    return f"**{text.escape(headline)}** {text.escape(comparison.sentence(tuned.name, found))}"


def evidence(model: ModelEntry, tuned: Entry, entries: Sequence[Entry]) -> str:
    """Return the file's results against its rivals and on each text, and say what the texts are."""
    found = quality.comparisons(tuned, entries)[:_MOST_OPPONENTS]
    if not found:
        return ""
    blocks = [text.escape(comparison.sentence(tuned.name, rival)) for rival in found[1:]]
    corpora = list(dict.fromkeys(corpus for each in found for corpus in each.by_corpus))
    if len(corpora) > 1:
        rows = [["Text", *(f"KLD ratio against {quality.opponent(each)}" for each in found)]]
        rows.append(["All, as a geometric mean", *map(comparison.cell, found)])
        for corpus in corpora:
            cells = [comparison.cell(each.by_corpus[corpus]) if corpus in each.by_corpus else "" for each in found]
            rows.append([corpus, *cells])
        blocks.append(text.table(rows, range(len(rows[0]))))
    blocks.append("A ratio below 1 is better. Its 95% interval comes from resampling the documents of this text:")
    described = (f"{corpus}: {texts.describe(model, entries, corpus)}" for corpus in corpora)
    return "\n\n".join([*blocks, "\n".join(f"- {text.escape(line)}" for line in described)])


def table(tuned: Sequence[Entry], entries: Sequence[Entry]) -> str:
    """Return a table of each tuned file's result against the baseline, if there are several."""
    rows = [["Tuned file", "Size", "Against", "Result", "KLD ratio", "Worse on"]]
    for entry in tuned:
        for found in quality.comparisons(entry, entries)[:1]:
            worse = ", ".join(corpus for corpus, own in found.by_corpus.items() if own.verdict == "worse")
            result = [quality.opponent(found), quality.headline(found), quality.figures(found), worse]
            rows.append([entry.name, text.size(entry.bytes), *result])
    return text.table(rows, (0, 2, 3, 4, 5)) if len(rows) > 2 else ""
