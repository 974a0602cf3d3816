"""What a catalog holds against a file: a check that it fails alone, or evaluation text that its calibration saw."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from quantmill.evaluate.against_stock import unseen_corpora
from quantmill.records.catalog import Entry
from quantmill.records.jobs import Manifest, Row
from quantmill.records.results import OverlapResult

_CHECKS = ("chat-prompt", "chat-stop", "first-token")  # A file that fails one of these has a flag with that code.
_SEEN_SHARE = 0.01
_SAME_SIZE = 1.01  # A tuned file and the stock file that it matches differ by less than this.

Overlaps = dict[tuple[str, str], dict[str, float]]  # These are the shares of each model's evaluation sets.


def overlaps(manifest: Manifest) -> Overlaps:
    found = ((spec.key, spec.link.find(OverlapResult)) for spec in manifest.jobs if spec.step == "overlap")
    return {(key["model"], key["corpus"]): result.shares for key, result in found if result}


def seen_corpora(row: Row, shared: Overlaps) -> list[str]:
    """List the evaluation sets that have text in common with what a row's file was made from."""
    used = row.variant.corpora if row.variant else []
    return [
        corpus
        for corpus in row.divergence
        if corpus in used or any(shared.get((row.model, corpus), {}).get(own, 0) >= _SEEN_SHARE for own in used)
    ]


def failed_checks(entry: Entry, reference: Entry) -> Iterator[str]:
    """Yield a reason for each check that a file fails and its reference does not."""
    excused = {flag.code for flag in reference.flags}
    if not (reference.chat and reference.chat.samples):  # A reference that was too large to ask may not stop either.
        excused.add("chat-stop")
    for code in _CHECKS:
        if code not in excused and any(flag.code == code for flag in entry.flags):
            yield f"it fails the {code} check, unlike its reference"


def mean_kld(entry: Entry, corpora: Sequence[str]) -> float:
    return fmean(entry.divergence[corpus].kld for corpus in corpora)


def better_file(entry: Entry, others: Sequence[Entry]) -> Entry | None:
    """Return the closest to the original of the others that are no larger than this file, and closer than it."""
    better = []
    for other in others:
        corpora = unseen_corpora([entry, other])
        is_no_larger = (other.bytes or 0) <= _SAME_SIZE * (entry.bytes or 0)
        if corpora and is_no_larger and mean_kld(other, corpora) < mean_kld(entry, corpora):
            better.append((mean_kld(other, corpora) / mean_kld(entry, corpora), other))
    return min(better, key=lambda found: found[0])[1] if better else None
