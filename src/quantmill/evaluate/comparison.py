"""This module compares files that were scored on the same tokens, and puts the result into words.

Tables, cards, the page and the commands all take their verdicts and their wording from here.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from quantmill.maths import ratios
from quantmill.maths.divergence import Floats
from quantmill.records.catalog import Against, AgainstStock, Entry, Ratio, Verdict

NO_DIFFERENCE = "no measurable difference"
SAME_SIZE = 0.005  # Two files whose sizes differ by no more than this share count as equally large.

_NO_LOSS = 1e-8  # A smaller KLD is the noise of arithmetic, whose log would drag any line through it far down.
_ROUNDING = 1e-9  # Files with the same weights can have a ratio that is this far from 1.

Mixture = Sequence[tuple[Entry, float]]  # Its log KLD is the sum of these rows' log KLDs, each times its weight.


def unseen_corpora(entries: Sequence[Entry]) -> list[str]:
    """List the evaluation sets that can compare these files: all were measured on them, and none was calibrated."""
    return [
        corpus
        for corpus in (entries[0].divergence if entries else ())
        if all(corpus in entry.divergence and corpus not in entry.seen_corpora for entry in entries)
    ]


def log_kld(entry: Entry, corpora: Sequence[str]) -> float | None:
    """Return the log of a file's geometric mean KLD, or None unless it has a measurable one on all these sets."""
    klds = [entry.divergence[corpus].kld if corpus in entry.divergence else 0 for corpus in corpora]
    return fmean(map(math.log, klds)) if klds and min(klds) > _NO_LOSS else None


def ratio(entry: Entry, other: Mixture, corpora: Sequence[str]) -> Ratio:
    """Return a file's KLD over a mixture's, as a geometric mean over these sets. No KLD may be 0."""
    rows, powers = [entry, *(row for row, _ in other)], [1.0, *(-weight for _, weight in other)]
    log_ratio = fmean(
        sum(power * math.log(row.divergence[corpus].kld) for row, power in zip(rows, powers, strict=True))
        for corpus in corpora
    )
    sets = [sums for corpus in corpora if (sums := _paired_sums(rows, corpus)) is not None]
    margins = ratios.log_margins(sets, powers) if len(sets) == len(corpora) else None
    if margins is None:
        return Ratio(kld_ratio=math.exp(log_ratio))
    below, above = margins
    low, high = math.exp(log_ratio - below), math.exp(log_ratio + above)
    verdict: Verdict = "better" if high < 1 - _ROUNDING else "worse" if low > 1 + _ROUNDING else "same"
    return Ratio(kld_ratio=math.exp(log_ratio), kld_ratio_interval=[low, high], verdict=verdict)


def _paired_sums(rows: Sequence[Entry], corpus: str) -> Floats | None:
    """Return the sums of KLD as [documents, rows], if all the rows have them for the same documents."""
    first, columns = rows[0].divergence[corpus], []
    for found in (row.divergence[corpus] for row in rows):
        if not (found.by_document and first.by_document):
            return None
        if (found.corpus_sha256, found.by_document.tokens) != (first.corpus_sha256, first.by_document.tokens):
            return None
        columns.append(found.by_document.kld)
    return np.array(columns).T


def between(entry: Entry, other: Entry, corpora: Sequence[str] | None = None) -> Against | None:
    """Set a file against another, by default on all the sets that the calibration of neither saw."""
    corpora = unseen_corpora([entry, other]) if corpora is None else corpora
    if not (entry.bytes and other.bytes and corpora):
        return None
    by_corpus = {corpus: _pair(entry, other, [corpus]) for corpus in corpora}
    overall, size_ratio = _pair(entry, other, corpora), entry.bytes / other.bytes
    trade_off = {"better": size_ratio > 1 + SAME_SIZE, "same": False, "worse": size_ratio < 1 - SAME_SIZE}
    return Against(
        **dict(overall),
        by_corpus=by_corpus,
        name=other.name,
        size_ratio=size_ratio,
        trade_off=trade_off[overall.verdict],
    )


def _pair(entry: Entry, other: Entry, corpora: Sequence[str]) -> Ratio:
    """Return the ratio of two files, either of which may be an exact copy of the reference."""
    is_exact, other_is_exact = log_kld(entry, corpora) is None, log_kld(other, corpora) is None
    if is_exact and other_is_exact:
        return Ratio(kld_ratio=1.0, kld_ratio_interval=[1.0, 1.0])
    if is_exact:
        return Ratio(kld_ratio=0.0, kld_ratio_interval=[0.0, 0.0], verdict="better")
    if other_is_exact:
        return Ratio(kld_ratio=None, verdict="worse")
    return ratio(entry, [(other, 1.0)], corpora)


def dominates(entry: Entry, other: Entry, corpus: str) -> bool:
    """Say whether a file is no larger than another, and measurably closer to the original on this set."""
    if corpus not in unseen_corpora([entry, other]) or not 0 < (entry.bytes or 0) <= (other.bytes or 0):
        return False
    is_closer = entry.divergence[corpus].kld < other.divergence[corpus].kld
    return is_closer and _pair(entry, other, [corpus]).verdict == "better"


def cell(found: Ratio) -> str:
    """Word a ratio for a table, as in "0.73 (0.68 to 0.79)"."""
    if found.kld_ratio is None:
        return ""
    if found.kld_ratio_interval is None:
        return f"{_figure(found.kld_ratio)} (no interval)"
    figures = f"{_figure(found.kld_ratio)} ({_span(found.kld_ratio_interval)})"
    return f"{figures}, {NO_DIFFERENCE}" if found.verdict == "same" else figures


def words(found: Ratio) -> str:
    """Word a ratio for running text, as in "27% less KLD (ratio 0.73, 95% interval 0.68 to 0.79)"."""
    if found.kld_ratio is None:
        return ""
    figure = _figure(found.kld_ratio)
    if found.kld_ratio_interval is None:
        return f"a KLD ratio of {figure} (which proves nothing, as it has no interval)"
    figures = f"(ratio {figure}, 95% interval {_span(found.kld_ratio_interval)})"
    if found.verdict == "same":
        return f"{NO_DIFFERENCE} in KLD {figures}"
    return f"{_change(found.kld_ratio, 'less', 'more')} KLD {figures}"


def sentence(name: str, found: Against | AgainstStock) -> str:
    """Say how the row with this name compares, on which text, and on which sets the result is another."""
    if isinstance(found, Against) and found.kld_ratio is None:
        return f"{found.name} is exact, so {name} has no ratio to it."
    if found.kld_ratio is None:
        return ""
    if isinstance(found, Against):
        is_as_large = abs(found.size_ratio - 1) <= SAME_SIZE
        size = "is the same size" if is_as_large else f"is {_change(found.size_ratio, 'smaller', 'larger')}"
        opening = f"Against {found.name}, {name} {size} and shows"
    else:
        opening = f"Against {baseline_words(found)}, {name} shows"
    parts = [f"{opening} {words(found)}{_where(found.by_corpus)}."]
    if isinstance(found, Against) and found.trade_off:
        parts.append("The closer file is the larger one, so neither wins.")
    if found.verdict != "same":
        ties = [corpus for corpus, own in found.by_corpus.items() if own.verdict == "same"]
        parts += [f"There is {NO_DIFFERENCE} on {_listed(ties)}."] if ties else []
    for corpus, own in found.by_corpus.items():
        if own.verdict not in ("same", found.verdict):
            parts.append(f"On {corpus} it shows {words(own)}.")
    return " ".join(parts)


def baseline_words(found: AgainstStock) -> str:
    """Name what a file was set against at its size."""
    if len(found.baseline) > 1:
        return f"the line between {_listed(list(found.baseline))} at its size"
    return next(iter(found.baseline), "the best stock file of its size")


def _where(by_corpus: Mapping[str, Ratio]) -> str:
    if len(by_corpus) > 1:
        return f", as a geometric mean over {_listed(list(by_corpus))}"
    return "".join(f" on {corpus}" for corpus in by_corpus)


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _change(value: float, down: str, up: str) -> str:
    percent = 100 * abs(value - 1)
    digits = 1 if percent < 2 or 99 < percent < 100 else 0
    return f"{percent:,.{digits}f}% {down if value < 1 else up}"


def _figure(value: float) -> str:
    """Format a ratio with enough digits to show on which side of 1 it lies."""
    if not 0.1 <= value < 1000:
        return f"{value:.2g}"
    return f"{value:.3f}" if 0 < abs(value - 1) < 0.01 else f"{value:.2f}"


def _span(interval: Sequence[float]) -> str:
    return " to ".join(map(_figure, interval))
