"""A `size`, or that of a row, holds for the file as it is released, so room is left for the edits to its header."""

from quantmill.config.metadata import AUTHOR_KEY
from quantmill.config.methods import GGUF
from quantmill.config.models import LONGEST_HUB_NAME
from quantmill.errors import QuantmillError
from quantmill.formats.gguf_header import Header
from quantmill.jobs.harness import Job
from quantmill.records.allocation import Allocation
from quantmill.records.headers import Edits
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.results import BudgetResult


def narrowed(job: Job) -> BudgetResult:
    """Return an `allocate` job's budget without that room.

    There is room for a publisher's name too, so that adding `publish` later makes no file anew.
    """
    bounds, manifest = job.result("budget", BudgetResult), Manifest.load()
    if not _has_size(manifest, job.spec):
        return bounds
    edits = manifest.edits[job.spec.key["model"]]
    spare_bytes = bounds.most_bytes - sum(min(sizes.values()) for sizes in bounds.options.values())
    needed_bytes = _added_bytes(edits)
    if needed_bytes > spare_bytes:
        raise QuantmillError(
            f"{bounds.target} is too small for the smallest file with the keys that are added to its header; "
            f"ask for {needed_bytes - spare_bytes} bytes more"
        )
    signed = edits.model_copy(update={"metadata": edits.metadata | {AUTHOR_KEY: "x" * LONGEST_HUB_NAME}})
    most_bytes = bounds.most_bytes - min(max(needed_bytes, _added_bytes(signed)), spare_bytes)
    # The edits that are known fill a part of the target, and what is only kept free does not.
    least_bytes = min(bounds.least_bytes - needed_bytes, most_bytes)
    return bounds.model_copy(update={"most_bytes": most_bytes, "least_bytes": least_bytes})


def holds(manifest: Manifest, spec: Spec) -> bool:
    """Say whether a finished allocation has room for the edits that the config asks for now."""
    needed_bytes = _added_bytes(manifest.edits[spec.key["model"]]) if spec.key["model"] in manifest.edits else 0
    bounds = spec.parents["budget"].find(BudgetResult) if needed_bytes and _has_size(manifest, spec) else None
    if bounds is None or not spec.link.artifact.exists():
        return True
    chosen = Allocation.load(spec.link.artifact).tensors
    return sum(bounds.options[name][choice.type] for name, choice in chosen.items()) + needed_bytes <= bounds.most_bytes


def _has_size(manifest: Manifest, allocation: Spec) -> bool:
    budget = next(spec for spec in manifest.jobs if spec.link == allocation.parents["budget"])
    return bool(budget.settings["target"].keys() & {"size_bytes", "row"})


def _added_bytes(edits: Edits) -> int:
    """Return the most that the edits add to a header, which is the size of one that has nothing else."""
    header = Header(3, {}, []).with_values(edits.values("tuned", GGUF))
    return len(header.to_bytes()) if header.entries else 0
