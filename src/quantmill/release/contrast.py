"""This module sets each tuned file beside the stock file that is nearest in size, for its card."""

from collections.abc import Sequence

from quantmill import text
from quantmill.config.methods import STOCK
from quantmill.evaluate.against_stock import unseen_corpora
from quantmill.records.catalog import Entry
from quantmill.records.results import Divergence


def _pair(tuned: Entry, entries: Sequence[Entry]) -> tuple[str, Divergence, Entry, Divergence] | None:
    """Return a corpus that calibration did not see, a tuned file's divergence there, and the nearest stock file's."""
    corpus = next(iter(unseen_corpora([tuned])), "")
    others = [e for e in entries if e.method == STOCK and corpus in e.divergence and e.divergence[corpus].kld > 0]
    stock = min(
        others, key=lambda e: (abs((e.bytes or 0) - (tuned.bytes or 0)), e.divergence[corpus].kld), default=None
    )
    return (corpus, tuned.divergence[corpus], stock, stock.divergence[corpus]) if stock else None


def sentence(tuned: Entry, entries: Sequence[Entry]) -> str:
    if tuned.divergence and not unseen_corpora([tuned]):
        return "These files were measured only on text that their calibration saw, so this card makes no comparison."
    if not (pair := _pair(tuned, entries)):
        return "No stock file was measured beside these, so this card makes no comparison."
    corpus, ours, stock, theirs = pair
    ratio = ours.kld / theirs.kld
    change = f"{1 - ratio:.0%} less" if ratio <= 1 else f"{ratio - 1:.0%} more"
    return text.escape(
        f"{tuned.name} ({text.size(tuned.bytes)}) strays {change} from the original model than the stock {stock.name} "
        f"({text.size(stock.bytes)}): its KLD on {corpus} is {text.with_error(ours.kld, ours.kld_stderr)} against "
        f"{text.with_error(theirs.kld, theirs.kld_stderr)}, and it picks the original's next token {ours.top1:.1%} of "
        f"the time against {theirs.top1:.1%}."
    )


def table(tuned: Sequence[Entry], entries: Sequence[Entry]) -> str:
    """Return a table of all the pairs, if there are several."""
    rows = [["Tuned file", "Size", "KLD", "Nearest stock file", "Its size", "Its KLD"]]
    for entry in tuned:
        if pair := _pair(entry, entries):
            _, ours, stock, theirs = pair
            rows.append([entry.name, text.size(entry.bytes), f"{ours.kld:.3g}"])
            rows[-1] += [stock.name, text.size(stock.bytes), f"{theirs.kld:.3g}"]
    return text.table(rows, (0, 3)) if len(rows) > 2 else ""
