"""These tables show in a terminal how some files measured, for `make` and `score`."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from quantmill import paths, text
from quantmill.evaluate import comparison
from quantmill.records.catalog import Entry


def catalog_line() -> str:
    return f"The whole catalog is in {Path(paths.CATALOG_SITE).absolute()}"


def overview(rows: Sequence[Entry]) -> list[str]:
    """Return a table with a line for each file, and its notes. Text that a calibration saw counts only if all is."""
    corpora = comparison.unseen_corpora(rows) or list(rows[0].divergence)
    cells = [["Variant", "Size", "bpw", "KLD", "Same top token", "Decode t/s"]]
    for row in rows:
        scores, speeds = [row.divergence[corpus] for corpus in corpora], row.headline_speeds()
        log_kld = comparison.log_kld(row, corpora)
        kld = f"{0 if log_kld is None else math.exp(log_kld):.3g}" if scores else ""
        top = f"{fmean(found.top1 for found in scores):.1%}" if scores else ""
        decode = text.rate(speeds[0].decode_tps, measured=True) if speeds else ""
        cells.append([row.name, text.size(row.bytes), f"{row.bpw:.2f}", kld, top, decode])
    if not any(line[-1] for line in cells[1:]):
        cells = [line[:-1] for line in cells]
    mean = f", as a geometric mean over {len(corpora)} texts" if len(corpora) > 1 else ""
    notes = [f"{row.name}: {flag.message}" for row in rows for flag in row.flags]
    legend = f"KLD is the divergence from the unquantized model{mean}; lower is better."
    return [text.table(cells), "\n".join([legend, *notes])]


def by_text(rows: Sequence[Entry]) -> str:
    """Return a table of the files' KLDs on each evaluation set. For two files it has the first's over the second's."""
    is_pair, unseen = len(rows) == 2, comparison.unseen_corpora(rows)
    cells = [["Text", "Tokens", *(row.name for row in rows), *["Ratio (95% interval)"] * is_pair]]
    for corpus, first in rows[0].divergence.items():
        klds = (text.with_error(row.divergence[corpus].kld, row.divergence[corpus].kld_stderr) for row in rows)
        cells.append([corpus, f"{first.tokens:,}", *klds])
        if is_pair:  # Real traffic repeats itself, so even a log's held-out part may count as seen.
            found = comparison.between(rows[0], rows[1], [corpus])
            caveat = "" if corpus in unseen else "; a calibration saw some of this text"
            cells[-1].append(comparison.cell(found) + caveat if found else "")
    return text.table(cells, left=(0, -1) if is_pair else (0,)) if cells[1:] else ""
