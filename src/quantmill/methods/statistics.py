"""The `calibrate` job gathers the statistics that all calibrated variants of a model share, whatever their format.

With `scatter`, other jobs each take a range of its blocks. Hidden states go forwards through one job after another, and
gradients come back the same way. That is all that one block needs of the others, so the ranges are then measured side
by side. Rounding needs only a range's own statistics, so it is scattered without such a chain.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantmill import files, paths
from quantmill.calibration import costs
from quantmill.calibration.ranges import BlockRange
from quantmill.calibration.source import ModelAndText
from quantmill.config.expansion import Variant
from quantmill.corpus import windows
from quantmill.evaluate.vision.calibration import embeddings_for, with_images
from quantmill.jobs.graph import PlannedModel
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.methods import hollow
from quantmill.model import folder, tokenizer
from quantmill.records.jobs import Link, Manifest
from quantmill.records.results import CalibrateResult, CorpusResult, FileResult, WeightsResult
from quantmill.schema import Strict, fingerprint

if TYPE_CHECKING:
    from quantmill.calibration.stages import Calibration

Parents = dict[str, Link]


class ShareResult(Strict):
    """A share leaves only its file."""


def add_calibration(model: PlannedModel, variant: Variant) -> Link:
    """Add the calibration on the variant's text, unless another variant has."""
    corpus, parents = str(variant.calibration), walk_parents(model, variant) | gguf_parents(model)
    return model.add("calibrate", [corpus], **parents, **_add_calibration_shares(model, corpus, parents))


def walk_parents(model: PlannedModel, variant: Variant) -> Parents:
    """Return the parents of a job that passes the variant's calibration windows through the model."""
    return {"corpus": with_images(model, str(variant.calibration)), "weights": model.walkable()}


def gguf_parents(model: PlannedModel) -> Parents:
    """Return the parents that give the GGUF whose tensors a calibration measures, if the model is converted."""
    if not model.is_converted:
        return {}
    if model.pin.is_gguf:  # The reference's tensors must have the values of the unpacked model's.
        return model.proven | {
            "reference": model.add("stock", ["@BF16"], {"type": "BF16", "grow": True}, **model.proven)
        }
    return model.proven


def add_rounding_shares(
    model: PlannedModel, kind: str, variant: Variant, settings: Mapping[str, Any], parents: Parents
) -> Parents:
    """Add the shares of a rounding, if the model has any, and return them as parents of the job that gathers."""
    add = partial(_add_share, model, variant.name, settings, parents, kind)
    return {f"blocks_{share.number}": add(share, {}) for share in _ranges(model)}


def shares_of(job: Job) -> list[Path]:
    """Return the outputs of the jobs that did this one's work on the blocks, in the order of the blocks."""
    count = sum(role.startswith("blocks_") for role in job.spec.parents)
    return [job.file(f"blocks_{number}") for number in range(count)]


@contextmanager
def model_and_text(job: Job) -> Iterator[ModelAndText]:
    model, tokens = job.result("weights", WeightsResult), [window.tokens for window in windows.load(job.file("corpus"))]
    with folder.view(model, job.spec.key["model"], weights=True) as path:
        yield ModelAndText(path, tokens, model.trust_remote_code, embeddings_for(job))


def _add_calibration_shares(model: PlannedModel, corpus: str, parents: Parents) -> Parents:
    shares = _ranges(model)
    if not shares:
        return {}
    add = partial(_add_share, model, corpus, {}, parents)
    entering: list[Parents] = [{}]  # Each of these gives the hidden states that enter a share, or the head.
    for share in shares:
        entering.append({"hidden": add("forwards", share, entering[-1])})
    leaving: list[Parents] = [{}]  # Each of these gives the gradients at the start of a share, or of the head.
    for share in reversed([*shares, BlockRange(len(shares), len(shares))]):
        leaving.insert(0, {"gradients": add("backwards", share, entering[share.number] | leaving[0])})
    gathered = entering[-1] | leaving[0]
    for share in shares:
        passed = entering[share.number] | leaving[share.number + 1]
        gathered[f"blocks_{share.number}"] = add("calibrate_blocks", share, passed)
        gathered |= {f"{role}_{share.number}": link for role, link in passed.items()}  # The gathering deletes them.
    return gathered


def _ranges(model: PlannedModel) -> list[BlockRange]:
    count = min(model.config.scatter, model.pin.shape.layers or model.config.scatter)
    return [BlockRange(number, count) for number in range(count)] if count > 1 else []


def _add_share(
    model: PlannedModel,
    name: str,
    settings: Mapping[str, Any],
    common: Parents,
    kind: str,
    share: BlockRange,
    own: Parents,
) -> Link:
    return model.add(kind, [name, share.name], {**settings, "share": list(share)}, **common, **own)


@contextmanager
def _calibration(job: Job, work: Path) -> Iterator["Calibration"]:
    """Yield the calibration of a job's model on its corpus, which writes into the folder `work`."""
    from quantmill.calibration import stages
    from quantmill.calibration.layout import Layout
    from quantmill.methods import gguf_layout

    limit_bytes = Manifest.load().max_memory_bytes(job.spec.link)
    with model_and_text(job) as source:
        if "reference" in job.spec.parents:
            reference, tensors = job.file("reference"), hollow.reference_tensors(job)
            yield gguf_layout.prepare_calibration(job.engine, source, reference, work, limit_bytes, tensors)
        else:
            encoder = tokenizer.load(job.result("weights", WeightsResult), job.spec.key["model"])
            yield stages.prepare(Layout(source.model()), encoder, source.windows, work, limit_bytes)


@contextmanager
def _resumed_calibration(job: Job) -> Iterator["Calibration"]:
    """Yield a calibration whose folder becomes the job's output. If the job was stopped before, it goes on."""
    link, parents = job.spec.link, job.spec.parents
    inputs = [link.fingerprint, job.result("corpus", CorpusResult).sha256]
    if "reference" in parents:
        inputs.append(job.result("reference", FileResult).sha256)
    inputs += sorted(parent.fingerprint for parent in parents.values() if parent.kind.share)
    with files.resumable(link.artifact, fingerprint(inputs)) as work, _calibration(job, work) as found:
        yield found


def _given(job: Job, role: str) -> Path | None:
    return job.file(role) if role in job.spec.parents else None


def _calibrate(job: Job) -> CalibrateResult:
    """Walk the model's layers, or gather the walks of other jobs."""
    with _resumed_calibration(job) as found:
        if shares := shares_of(job):
            found.run_outer(job.file("hidden"), job.file("gradients"), shares)
        else:
            found.run()
    return CalibrateResult(**found.summary)


def _forwards(job: Job) -> ShareResult:
    with job.output() as path, files.scratch(job.spec.link.artifact) as work, _calibration(job, work) as found:
        shutil.move(found.pass_forwards(BlockRange.of_job(job.spec.settings), _given(job, "hidden")), path)
    return ShareResult()


def _backwards(job: Job) -> ShareResult:
    blocks = BlockRange.of_job(job.spec.settings)
    with job.output() as path, files.scratch(job.spec.link.artifact) as work, _calibration(job, work) as found:
        shutil.move(found.pass_backwards(blocks, _given(job, "hidden"), _given(job, "gradients")), path)
    return ShareResult()


def _calibrate_blocks(job: Job) -> ShareResult:
    with _resumed_calibration(job) as found:
        found.run_blocks(BlockRange.of_job(job.spec.settings), _given(job, "hidden"), job.file("gradients"))
    return ShareResult()


# This makes the kind of job that takes a range of the blocks of another.
share_kind = partial(JobKind, result=ShareResult, gpu=GpuUse.ONE, intermediate=True, share=True)

_WILDCARDS = ("model", "corpus", "share")

REGISTERED = (
    JobKind(
        "calibrate",
        ("model", "corpus"),
        _calibrate,
        CalibrateResult,
        costs.calibration,
        outputs=(paths.STATISTICS,),
        gpu=GpuUse.ONE,
        intermediate=True,
    ),
    share_kind("forwards", _WILDCARDS, _forwards, cost=costs.forwards, outputs=(paths.HIDDEN_STATES,)),
    share_kind("backwards", _WILDCARDS, _backwards, cost=costs.backwards, outputs=(paths.GRADIENTS,)),
    share_kind(
        "calibrate_blocks", _WILDCARDS, _calibrate_blocks, cost=costs.calibration, outputs=(paths.STATISTICS_SHARE,)
    ),
)
