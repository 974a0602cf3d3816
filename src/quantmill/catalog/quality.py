"""This module holds what the page and the cards show of quality: scores, the baseline, and each file's comparisons."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from quantmill.catalog import fits, texts
from quantmill.evaluate import against_stock, comparison
from quantmill.maths import ratios
from quantmill.records.catalog import Against, AgainstStock, Entry, Ratio
from quantmill.records.results import Divergence

OVERALL = "*"  # This stands for the mean of several evaluation sets. No corpus can have it as its name.

_NORMAL_95 = 1.96


class MeanKld(NamedTuple):
    kld: float  # Of several sets, this is the geometric mean.
    interval: Sequence[float] | None
    top1: float
    seen: bool  # The file's calibration saw some of the text.


def views(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Return the sets of each way to look at a model's rows. The first is the default, and the fairest there is."""
    averaged = texts.averaged(entries)
    each = {corpus: [corpus] for corpus in [*averaged, *texts.measured(entries)]}
    return {OVERALL: averaged} | each if len(averaged) > 1 else each


def score(entry: Entry, corpora: Sequence[str]) -> MeanKld | None:
    if not corpora or not all(corpus in entry.divergence for corpus in corpora):
        return None
    found = [entry.divergence[corpus] for corpus in corpora]
    top1, seen = fmean(each.top1 for each in found), any(corpus in entry.seen_corpora for corpus in corpora)
    loss = comparison.log_kld(entry, corpora)
    if loss is None:
        return MeanKld(0, None, top1, seen)
    margins = _log_margins(found)
    interval = [math.exp(loss - margins[0]), math.exp(loss + margins[1])] if margins else None
    return MeanKld(math.exp(loss), interval, top1, seen)


def _log_margins(found: Sequence[Divergence]) -> tuple[float, float] | None:
    """Return how far the 95% interval reaches below and above a mean log KLD, which is a ratio of sums to tokens."""
    sums = [np.array([each.by_document.kld, each.by_document.tokens]).T for each in found if each.by_document]
    if len(sums) == len(found):
        return ratios.log_margins(sums, [1, -1])
    if len(found) == 1 and found[0].kld_stderr:  # Earlier records have no sums by document.
        margin = _NORMAL_95 * found[0].kld_stderr / found[0].kld
        return margin, margin
    return None


def baseline(entries: Sequence[Entry], corpora: Sequence[str]) -> list[tuple[int, float]]:
    """Return the bytes and KLD of the corners of the line that ratios are taken against, as it lies on these sets.

    The files on the line are chosen once, on all the sets, so on a single one another file can lie below it.
    """
    averaged = texts.averaged(entries)
    points, own_losses = [], []
    for entry in filter(against_stock.is_baseline, entries):
        overall, own = comparison.log_kld(entry, averaged), comparison.log_kld(entry, corpora)
        if entry.bytes and overall is not None and own is not None:
            points.append((entry.bytes, overall))
            own_losses.append(own)
    corners = []
    for size in sorted({size for size, _ in points}):
        weights = against_stock.line(size, points)
        corners.append((size, math.exp(sum(weight * own_losses[index] for index, weight in weights.items()))))
    return corners


def dominator(entry: Entry, entries: Sequence[Entry], corpora: Sequence[str]) -> str | None:
    """Name the closest usable file for the same runtime that is no larger than this one, and measurably closer."""
    own = comparison.log_kld(entry, corpora)
    closer = []
    for other in entries:
        is_usable = other.status == "ok" and not other.rejected and fits.layout(other) == fits.layout(entry)
        is_fair = set(corpora) <= set(comparison.unseen_corpora([entry, other]))
        if own is not None and is_usable and is_fair and 0 < (other.bytes or 0) <= (entry.bytes or 0):
            loss = comparison.log_kld(other, corpora)
            if loss is None or loss < own:
                closer.append((-math.inf if loss is None else loss, other))
    for _, other in sorted(closer, key=lambda found: found[0]):
        if (found := comparison.between(other, entry, corpora)) and found.verdict == "better":
            return other.name
    return None


def ties(ranked: Sequence[Entry]) -> dict[str, list[str]]:
    """For each of these rows, which are in the order of their KLD, name the neighbours that it cannot be told from."""
    found: dict[str, list[str]] = {entry.name: [] for entry in ranked}
    measured = [entry for entry in ranked if comparison.log_kld(entry, list(entry.divergence)) is not None]
    for place, entry in enumerate(measured):
        for other in measured[place + 1 :]:
            pair = comparison.between(entry, other)
            if not (pair and pair.kld_ratio_interval and pair.verdict == "same"):
                break
            found[entry.name].append(other.name)
            found[other.name].append(entry.name)
    return found


def comparisons(entry: Entry, entries: Sequence[Entry]) -> list[Against | AgainstStock]:
    """List what a file is set against: the baseline at its size, and then the rivals from the nearest in size.

    Where the baseline does not reach, its nearest file stands in.
    """
    rivals = sorted((rival for rival in entry.against if rival.kld_ratio), key=lambda r: abs(math.log(r.size_ratio)))
    found = entry.against_stock
    first: Against | AgainstStock | None
    if found and found.kld_ratio:
        first, names = against_stock.worth_showing(entry), set(found.baseline)
    else:
        others = [other for other in entries if against_stock.is_baseline(other) and other is not entry and other.bytes]
        others.sort(key=lambda other: abs((other.bytes or 0) - (entry.bytes or 0)))
        pairs = (comparison.between(entry, other) for other in others)
        first = next((pair for pair in pairs if pair and pair.kld_ratio), None)
        names = {first.name} if first else set()
    alike = [rival for rival in rivals if names == {rival.name}]  # The baseline is this rival, so it is given once.
    return [*(alike or filter(None, [first])), *(rival for rival in rivals if rival not in alike)]


def figures(found: Ratio) -> str:
    """Give a ratio with its interval, for a place that has the verdict beside it."""
    return comparison.cell(found).removesuffix(f", {comparison.NO_DIFFERENCE}")


def opponent(found: Against | AgainstStock) -> str:
    return found.name if isinstance(found, Against) else comparison.baseline_words(found)


def outcome(found: Against | AgainstStock) -> str:
    """Return the verdict, unless the closer file is also the larger."""
    return "trade-off" if isinstance(found, Against) and found.trade_off else found.verdict


def headline(found: Against | AgainstStock) -> str:
    """Give the result in a few words, as in "27% less KLD", with any difference in size."""
    words = comparison.words(found).partition(" (")[0] if found.kld_ratio_interval else "not proven either way"
    if isinstance(found, Against) and abs(found.size_ratio - 1) > comparison.SAME_SIZE:
        return f"{words}, at {found.size_ratio:.0%} of the size"
    return words


def losses(found: Against | AgainstStock) -> list[str]:
    """List the sets on which a file is measurably worse, unless it is that overall, which says enough."""
    worse = [corpus for corpus, own in found.by_corpus.items() if own.verdict == "worse"]
    return [] if found.verdict == "worse" else worse
