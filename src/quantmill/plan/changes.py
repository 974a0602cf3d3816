"""Each correction or improvement of a step is listed here, with the results that it makes out of date.

A step's version is the highest that a change gives it, and is part of its jobs' fingerprints. `migration.py` carries
the results that no change affects over to the new fingerprints, and all others are due.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantmill.config.corpora import BUILTIN_CALIBRATION
from quantmill.config.methods import GGUF
from quantmill.errors import QuantmillError
from quantmill.plan import rechecks
from quantmill.records.jobs import Link, Manifest, Record, Row, Spec


@dataclass(frozen=True)
class Change:
    versions: Mapping[str, int]  # The change raises these steps to these versions.
    why: str
    covers: Callable[[Spec], bool] = lambda _spec: True  # Only the jobs with such settings can be affected.
    # Of those, only the jobs are affected of which this says so, given their earlier records.
    recheck: Callable[[Manifest, Spec, Record], bool] | None = None
    # Without this, a job with the same settings keeps its result, and the change only explains why others are due.
    is_fault: bool = True


def _reads_own_text(spec: Spec) -> bool:
    sources = spec.settings["corpus"]["sources"]
    return "carried" not in spec.settings and not all("builtin" in source for source in sources)


def _reads_own_task(spec: Spec) -> bool:
    return not {"data", "include", "num_fewshot"}.isdisjoint(spec.settings["task"])


def _runs_gguf(spec: Spec) -> bool:
    file = spec.parents.get("file") or spec.parents.get("reference")
    return "engine" in spec.parents and file is not None and file.kind.format == GGUF


def _folded_unasked(spec: Spec) -> bool:
    method = spec.settings["method"]
    folded = method in ("nvfp4", "mxfp4") or (method == "int8" and "activations" in spec.settings)
    return folded and not spec.settings.get("fold")


_TUNED_STEPS = ("calibrate", "forwards", "backwards", "calibrate_blocks", "round_blocks", "tuned", "choose")
_SCORING_STEPS = ("reference_scores", "divergence", "long_context", "image_scores", "images", "assistant", "solve")

CHANGES = (
    Change(
        {"weights": 2},
        "Some models' rope settings or FP8 scales were misread.",
        recheck=rechecks.misread_model,
    ),
    Change(
        {"convert": 3},
        "Some models were converted without a repair that they need, such as a stop token or a rope setting.",
        recheck=rechecks.misconverted_model,
    ),
    Change(
        {"documents": 2},
        "Tables, JSON rows and conversations were misread, or lost text such as replies, tool calls and reasoning.",
        covers=_reads_own_text,
        recheck=rechecks.reads_otherwise,
    ),
    Change(
        {"corpus": 2},
        "Conversations were rendered wrongly, or the windows of one document were taken to be independent.",
        covers=_reads_own_text,
        recheck=rechecks.cuts_otherwise,
    ),
    Change(
        {"corpus": 3},
        "A wide model now gets more of the built-in calibration text.",
        covers=lambda spec: spec.key["corpus"] == BUILTIN_CALIBRATION and "samples" in spec.settings["corpus"],
        is_fault=False,
    ),
    Change(
        {"task_data": 2},
        "Numbers, booleans and lists in a task's table were read as text, or its solved examples were drawn wrongly.",
        covers=_reads_own_task,
        recheck=rechecks.reads_otherwise,
    ),
    Change(
        {"task": 2},
        "A task's choice whose first token merges with the end of the prompt was scored wrongly.",
        covers=lambda spec: not spec.settings["generates"],
        recheck=lambda _manifest, _spec, record: record.checksum is None,  # Only the first release had the fault.
    ),
    Change(
        dict.fromkeys(_SCORING_STEPS, 2) | {"task": 3},
        "Scores on the packaged engine left out the rounding of activations that files are served with.",
        covers=_runs_gguf,
        recheck=rechecks.scored_through_blas,
    ),
    Change(
        dict.fromkeys(_TUNED_STEPS, 2) | {"allocate": 3},
        "Tuned files are now calibrated for any first token, and folded only on request, so that LoRA adapters fit.",
    ),
    Change(
        {"checkpoint": 3},
        "FP4 and INT8 variants are now folded only on request, so that LoRA adapters fit.",
        covers=_folded_unasked,
    ),
    Change(
        {"mlx": 2, "mlx_sensitivity": 2},
        "MLX variants are now folded only on request, so that LoRA adapters fit.",
        covers=lambda spec: not spec.settings.get("fold"),
        is_fault=False,
    ),
    Change(
        {"checkpoint": 4, "fold": 2},
        "A folded file now says so in its header.",
        covers=lambda spec: spec.step == "fold" or spec.settings["method"] == "awq",
        is_fault=False,
    ),
    Change(
        {"checkpoint": 5, "mlx": 3},
        "The variants of a local model held files or paths of the run that trained it.",
        recheck=rechecks.copied_private_files,
    ),
    Change(
        {"checkpoint": 6},
        "A head that was trained apart from the embeddings was still tied to them in a variant's config.",
        recheck=rechecks.has_untied_head,
    ),
    Change(
        {"checkpoint": 7, "mlx": 4, "sensitivity": 2, "fold": 3},
        "Calibrated safetensors and MLX variants now share the calibration of tuned files, which lowers their KLD.",
        covers=lambda spec: not {"corpus", "statistics"}.isdisjoint(spec.parents),
        is_fault=False,
    ),
    Change({"merge": 2}, "An adapter's `alpha_pattern` could miss its layers.", recheck=rechecks.has_alpha_pattern),
    Change(
        {"chat": 2},
        "The chat check now gives the cause and the cure of a prompt that differs.",
        recheck=lambda _manifest, _spec, record: bool(record.result["prompt_problem"]),
    ),
    Change({"given_imatrix": 2}, "A file made with your own importance matrix had your file names in its header."),
    Change({"catalog": 5}, "The catalog now rejects a file that fails a check which its reference passes."),
    Change({"release": 2}, "A release now holds your own text and file names only if `publish.share` names them."),
    Change(
        {"corpus": 4},
        "Built-in text is now written from a much wider pool of prompts, and its amount follows the hardware.",
        covers=lambda spec: any(source.get("builtin") == "generated" for source in spec.settings["corpus"]["sources"]),
        is_fault=False,
    ),
    Change(
        {"reference_scores": 3},
        "Divergence now leaves out a window's first tokens, and keeps the sums by document that intervals need.",
    ),
    Change(
        {"catalog": 6},
        "The catalog now gives each comparison an interval, and compares every file with the existing ones.",
    ),
    Change(
        {"calibrate": 3, "calibrate_blocks": 3},
        "An expert's tokens now count by their routing weights, and the tensors of an FP8 source get statistics.",
    ),
    Change(
        {"tuned": 3},
        "A high effort now refits and trains a file on a budget of tokens.",
        covers=lambda spec: spec.settings.get("effort") == "high",
    ),
)


def version_of(step: str) -> int:
    return max((change.versions[step] for change in CHANGES if step in change.versions), default=1)


def first_version_of(step: str) -> int:
    """Return the version that a step had in all records of format 1, which do not state it."""
    return min((change.versions[step] - 1 for change in CHANGES if step in change.versions), default=1)


def since(version: int, spec: Spec) -> list[Change]:
    """Return the changes after this version of a job's step that can affect the job."""
    return [change for change in CHANGES if change.versions.get(spec.step, 0) > version and change.covers(spec)]


def affecting(manifest: Manifest, spec: Spec, record: Record) -> Iterator[Change]:
    """Yield the changes that affect a job, since it left this record."""
    version = record.version or first_version_of(spec.step)
    for change in since(version, spec):
        try:
            is_affected = change.recheck is None or change.recheck(manifest, spec, record)
        except (QuantmillError, OSError):  # The job will meet the same error, and report it.
            is_affected = True
        if is_affected:
            yield change


def outdated(manifest: Manifest, due: Iterable[Spec]) -> dict[str, list[Link]]:
    """Return the due jobs whose earlier results a change has made out of date, by the reason."""
    found: dict[str, list[Link]] = {}
    for spec in due:
        record = _last_record(spec.link)
        for change in affecting(manifest, spec, record) if record else ():
            found.setdefault(change.why, []).append(spec.link)
    return found


def _last_record(job: Link) -> Record | None:
    """Return the record that lies in a job's place, whatever its fingerprint."""
    with suppress(OSError, ValueError):
        return Record.model_validate(json.loads(Path(job.record).read_bytes()))
    return None


def describe(found: Mapping[str, Sequence[Link]]) -> list[str]:
    """Return the lines that tell a user which results are out of date, and why."""
    if not found:
        return []
    lines = ["quantmill has changed since these results were made, so they are due, with all that follows from them:"]
    for why, jobs in found.items():
        lines += [f"- {why}", f"  {_listing(jobs)}"]
    return lines


def _listing(jobs: Sequence[Link], most: int = 12) -> str:
    if len(jobs) <= most:
        return ", ".join(job.title for job in jobs)
    return ", ".join(f"{step} ({count} jobs)" for step, count in Counter(job.step for job in jobs).items())


def behind(published: Manifest, row: Row) -> list[str]:
    """Say what has changed, since a plan was published, in the steps that made and measured one of its rows.

    Changes that affect only some inputs are named only if no other is, as the publisher's inputs cannot be checked.
    """
    wanted = {link.fingerprint for link in row.links()}
    found = []
    for spec in reversed(published.jobs):
        if spec.link.fingerprint in wanted:
            wanted |= {parent.fingerprint for parent in spec.parents.values()}
            found += since(spec.version, spec)
    certain = [change for change in found if change.recheck is None]
    return list(dict.fromkeys(change.why for change in certain or found))
