"""These parts of the catalog's README.md give each file's divergence, overall and on each evaluation set."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from quantmill import text
from quantmill.catalog import texts
from quantmill.evaluate import comparison
from quantmill.evaluate.against_stock import worth_showing
from quantmill.records.catalog import Comparison, Entry, ModelEntry
from quantmill.records.results import Divergence

_TITLES = ("KLD", "Median", "p99", "p99.9", "Top-1", "PPL")
_MOST_RATIO_COLUMNS = 3  # catalog.csv has the ratios to any further rivals.
_MEANING = "KLD from the reference is in nats: the mean ± its standard error, and then percentiles over the tokens."


def summary(entries: Sequence[Entry]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the main table's titles, and each row's cells by its name. Several sets give means."""
    corpora = texts.measured(entries)
    if len(corpora) > 1:
        averaged = texts.averaged(entries)
        return ["Mean KLD", "Mean top-1"], {entry.name: _means(entry, averaged) for entry in entries}
    if not corpora:
        return [], {entry.name: [] for entry in entries}
    return list(_TITLES), {entry.name: _cells(entry.divergence.get(corpora[0])) for entry in entries}


def notes(model: ModelEntry, entries: Sequence[Entry]) -> list[str]:
    """Say what the figures of `summary` are, and on which text they were measured."""
    corpora = texts.measured(entries)
    if len(corpora) > 1:
        return [
            f"Mean KLD is the geometric mean, and mean top-1 the plain one, over {', '.join(texts.averaged(entries))}. "
            "Each text has its own figures below."
        ]
    return [_MEANING, *_described(model, entries)] if corpora else []


def of(model: ModelEntry, entries: Sequence[Entry]) -> Iterator[text.Table]:
    """Yield the table of each file on each set, if there are several sets."""
    corpora, ratios = texts.measured(entries), _ratio_columns(entries)
    if len(corpora) < 2:
        return
    rows = [["Text", "Variant", *_TITLES, *ratios]]
    for corpus in corpora:
        for entry in (entry for entry in entries if corpus in entry.divergence):
            name = f"{entry.name} (seen)" if corpus in entry.seen_corpora else entry.name
            rows.append([corpus, name, *_cells(entry.divergence[corpus])])
            rows[-1] += [_ratio(column.get(entry.name), corpus) for column in ratios.values()]
    yield text.Table("Each text", rows, (0, 1, *range(-len(ratios), 0)), [_MEANING, *_described(model, entries)])


def _means(entry: Entry, corpora: Sequence[str]) -> list[str]:
    if not all(corpus in entry.divergence for corpus in corpora):
        return ["", ""]
    loss = comparison.log_kld(entry, corpora)
    top1 = fmean(entry.divergence[corpus].top1 for corpus in corpora)
    return ["0" if loss is None else f"{math.exp(loss):.3g}", f"{top1:.1%}"]


def _cells(found: Divergence | None) -> list[str]:
    if found is None:
        return [""] * len(_TITLES)
    quantiles = ["" if kld is None else f"{kld:.3g}" for kld in (found.kld_median, found.kld_p99, found.kld_p999)]
    perplexity = f"{found.perplexity:.2f}" if found.perplexity < 1e6 else f"{found.perplexity:.2e}"
    return [text.with_error(found.kld, found.kld_stderr), *quantiles, f"{found.top1:.1%}", perplexity]


def _ratio_columns(entries: Sequence[Entry]) -> dict[str, dict[str, Comparison]]:
    """Return the comparisons by the title of their column, and then by the name of their row."""
    columns: dict[str, dict[str, Comparison]] = {}
    for entry in entries:
        found = worth_showing(entry)
        if found and found.by_corpus:
            columns.setdefault("KLD over the baseline's", {})[entry.name] = found
    for entry in entries:
        for rival in entry.against:
            columns.setdefault(f"KLD over that of {rival.name}", {})[entry.name] = rival
    return dict(list(columns.items())[:_MOST_RATIO_COLUMNS])


def _ratio(found: Comparison | None, corpus: str) -> str:
    return comparison.cell(found.by_corpus[corpus]) if found and corpus in found.by_corpus else ""


def _described(model: ModelEntry, entries: Sequence[Entry]) -> list[str]:
    return [f"{corpus}: {texts.describe(model, entries, corpus)}" for corpus in texts.measured(entries)]
