"""What a catalog holds against a file: a check that it fails alone, or evaluation text that its calibration saw."""

from collections.abc import Iterator, Sequence

from quantmill import paths
from quantmill.corpus import overlap
from quantmill.evaluate import comparison
from quantmill.records.accuracy import ENDLESS, OTHER_TOKENS
from quantmill.records.catalog import Entry, Flag
from quantmill.records.jobs import Manifest, Row
from quantmill.records.results import OverlapResult

_FIRST_TOKEN, _CHAT_CHECKS = "first-token", ("chat-prompt", "chat-stop")  # These are the codes of flags.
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
        if corpus in used
        or any(shared.get((row.model, corpus), {}).get(own, 0) >= overlap.NOTABLE_SHARE for own in used)
    ]


def failed_checks(entry: Entry, reference: Entry) -> Iterator[str]:
    """Yield a reason for each check that a file fails and its reference does not."""
    for flag in entry.flags:
        if flag.code == _FIRST_TOKEN or (flag.code in _CHAT_CHECKS and _passes(reference, flag)):
            yield f"it fails the {flag.code} check in a way that its reference does not"


def _passes(reference: Entry, flag: Flag) -> bool:
    """Say whether the reference is known to be free of this fault. A large one is not asked, or not checked at all."""
    if not reference.chat or (ENDLESS in flag.message and not reference.chat.samples):
        return False
    theirs = [other.message for other in reference.flags if other.code == flag.code]
    if OTHER_TOKENS in flag.message or ENDLESS in flag.message:  # Any other fault of the reference may hide these.
        return not theirs
    return flag.message not in theirs


def better_file(entry: Entry, others: Sequence[Entry]) -> Entry | None:
    """Return the closest to the original of the others that are no larger than this file, and measurably closer."""
    better = []
    for other in others:
        is_no_larger = (other.bytes or 0) <= _SAME_SIZE * (entry.bytes or 0)
        found = comparison.between(other, entry) if is_no_larger else None
        if found and found.kld_ratio is not None and found.verdict == "better":
            better.append((found.kld_ratio, other))
    return min(better, key=lambda pair: pair[0])[1] if better else None


def smallest_passing(entries: Sequence[Entry]) -> str | None:
    """Name the smallest of a model's variants that is fully measured and that nothing rejects."""
    variants = [entry for entry in entries if entry.method != paths.REFERENCE_NAME]
    passing = [entry for entry in variants if entry.status == "ok" and not entry.rejected]
    if not passing:
        return None
    return min(passing, key=lambda entry: (entry.bytes, sum(found.kld for found in entry.divergence.values()))).name
