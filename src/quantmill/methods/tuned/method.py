"""This module registers the `tuned` method and its four jobs. Each job imports torch only when it runs."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from quantmill import files, paths
from quantmill.config import hardware
from quantmill.config.expansion import Keep, Target, Variant
from quantmill.config.gguf_types import FLOAT_TYPES, HIGHEST_TYPE, candidates
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import FitTarget, VariantEntry
from quantmill.corpus import windows
from quantmill.evaluate import verify
from quantmill.fit import anatomy, memory
from quantmill.fit.setup import Setup
from quantmill.jobs.costs import LIBRARY_BYTES, PYTHON_BYTES, Cost, Workload, trivial
from quantmill.jobs.harness import Job
from quantmill.methods.tuned import allocating, budget
from quantmill.methods.tuned.memory import calibration_footprint, held_out, hessian_entries, rounding_bytes
from quantmill.methods.tuned.statistics import Statistics
from quantmill.model import folder
from quantmill.records.allocation import Allocation
from quantmill.records.jobs import Link, Manifest
from quantmill.records.results import (
    AllocateResult,
    BudgetResult,
    CalibrateResult,
    CorpusResult,
    FileResult,
    WeightsResult,
)
from quantmill.registry.job_kind import GpuUse, JobKind
from quantmill.registry.method import GGUF, Choice, Method
from quantmill.schema import fingerprint

if TYPE_CHECKING:
    from quantmill.plan.graph import PlannedModel
    from quantmill.resources.workloads import SizedModel


class Tuned(Method):
    name, format = "tuned", GGUF
    version = 2
    targets, target_example = ("match", "bpw", "size", "fit"), "match: Q4_K_M"
    keys = (*targets, "keep", "fold", "max_memory")

    def expand(self, entry: VariantEntry) -> Iterator[Choice]:
        targets = [
            *((kind.upper(), Target(match=kind.upper())) for kind in entry.match),
            *((f"{bits:g}bpw", Target(bpw=bits)) for bits in entry.bpw),
            *(("".join(size.split()), Target(size_bytes=parse_bytes(size))) for size in entry.size),
            *((_fit_word(fit), Target(fit=fit)) for fit in entry.fit),
        ]
        keep = [Keep(pattern=pattern, type=kind) for pattern, kind in entry.keep.items()]
        for word, target in targets:
            yield Choice(
                f"{self.name}-{word}", word, {"target": target, "keep": keep, "fold": entry.fold}, calibrated=True
            )

    def add_jobs(self, model: "PlannedModel", variant: Variant) -> dict[str, Link]:
        weights, source, key = model.walkable(), dict(model.proven), [variant.name]
        pinned = model.plan.pins.lock.version_of(self.name)
        version = {"version": pinned} if pinned > 1 else {}
        if model.pin.is_gguf:  # The reference's tensors must have the values of the unpacked model's.
            source["reference"] = model.add("stock", ["@BF16"], {"type": "BF16", "grow": True}, **model.proven)
        statistics = model.add(
            "calibrate", [str(variant.calibration)], version, **model.calibration(variant), weights=weights, **source
        )
        wanted = {"keep": [], **variant.model_dump(include={"target", "keep"}, exclude_defaults=True)}
        if variant.target and (fit := variant.target.fit):
            wanted["devices"] = [*map(asdict, hardware.resolve(fit.gpu, hardware.table(model.plan.config.devices)))]
        bounds = model.add("budget", key, wanted, engine=source["engine"], reference=source["reference"])
        allocation = model.add("allocate", key, {"fold": variant.fold}, budget=bounds, statistics=statistics)
        made = {"statistics": statistics, "allocation": allocation}
        settings = version | {"label": variant.recipe} if version else {}
        return {"file": model.add("tuned", key, settings, **made, **source), **made}

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        target = variant.target
        assert target
        if target.match:
            return model.recipe_bytes(target.match)
        wanted = target.size_bytes or int((target.bpw or 32) * model.parameters / 8) + model.header_bytes
        if target.fit and model.outline and (largest := model.stock.get(HIGHEST_TYPE)):
            setup = Setup.of(target.fit, hardware.resolve(target.fit.gpu, model.devices))
            room_bytes = memory.room_for_weights(anatomy.anatomy(model.outline), setup, largest)
            elsewhere_bytes = (largest.lookup_bytes - largest.shared_bytes) * (not setup.devices[0].unified)
            wanted = room_bytes + elsewhere_bytes + model.header_bytes if room_bytes > 0 else 0
        return min(wanted, model.recipe_bytes(HIGHEST_TYPE))

    def smallest_bytes(self, model: "SizedModel", variant: Variant) -> int:
        if variant.recipe or not (model.stock and (outline := model.outline)):
            return 0

        def bytes_per_weight(kind: str) -> float:
            return outline.block_sizes[kind][1] / outline.block_sizes[kind][0]

        free = (t for t in outline.tensors if t.is_matrix and t.kind in FLOAT_TYPES and t.shape[0] % 32 == 0)
        kinds = {tensor.name: min(candidates(tensor.shape[0]), key=bytes_per_weight) for tensor in free}
        return anatomy.gguf_sizes(outline, kinds).file_bytes


def _fit_word(fit: FitTarget) -> str:
    context = f"{fit.context // 1024}k" if fit.context % 1024 == 0 else str(fit.context)
    parts = [re.sub(r"[^\w.+-]", "", fit.gpu.replace(",", "+")), context + f"x{fit.sequences}" * (fit.sequences > 1)]
    return "-".join(parts + [fit.cache_type] * (fit.cache_type != "f16"))


def _calibrate(job: Job) -> CalibrateResult:
    """Walk the model's layers, and measure what every tuned variant of it needs."""
    from quantmill.methods.tuned import making

    name, model, link = job.spec.key["model"], job.result("weights", WeightsResult), job.spec.link
    tokens = [window.tokens for window in windows.load(job.file("corpus"))]
    inputs = [link.fingerprint, job.result("corpus", CorpusResult).sha256, job.result("reference", FileResult).sha256]
    with files.resumable(link.artifact, fingerprint(inputs)) as work, folder.view(model, name, weights=True) as source:
        return making.calibrate(
            job.engine,
            source,
            job.file("reference"),
            tokens,
            work,
            trust_remote_code=model.trust_remote_code,
            max_memory_bytes=Manifest.load().max_memory_bytes(link),
            version=job.spec.settings.get("version", 1),
        )


def _resolve_budget(job: Job) -> BudgetResult:
    """Turn a tuned variant's target into bytes, and refuse one that cannot be met."""
    settings = job.spec.settings
    target, keep = Target.model_validate(settings["target"]), [*map(Keep.model_validate, settings["keep"])]
    devices = [hardware.Device(**fields) for fields in settings.get("devices", ())]
    wide = job.result("reference", FileResult).wide_tensors
    return budget.resolve(job.engine, job.file("reference"), target, keep, devices, wide)


def _allocate(job: Job) -> AllocateResult:
    """Give each tensor of a tuned variant its type."""
    bounds = job.result("budget", BudgetResult)
    allocation = allocating.allocate(bounds, Statistics.load(job.file("statistics")), fold=job.spec.settings["fold"])
    choices = allocation.tensors
    with job.output() as path:
        allocation.save(path)
    return AllocateResult(
        target=bounds.target,
        short=sum(bounds.options[name][choice.type] for name, choice in choices.items()) < bounds.least_bytes,
        plain_tensors={name: choice.reason for name, choice in choices.items() if choice.reason},
        unmeasured_tensors=[name for name, choice in choices.items() if not choice.measured],
        unreached_experts={name: found for name, choice in choices.items() if (found := choice.unreached_experts)},
        raised_tensors=[name for name, choice in choices.items() if choice.raised],
    )


def _round(job: Job) -> FileResult:
    """Round the reference as its allocation says. The file gets its name only after it has been read back."""
    from quantmill.methods.tuned import making

    statistics, allocation = Statistics.load(job.file("statistics")), Allocation.load(job.file("allocation"))
    version, label = job.spec.settings.get("version", 1), job.spec.settings.get("label")
    limit_bytes = Manifest.load().max_memory_bytes(job.spec.link)
    with job.output() as path:
        making.write(job.engine, job.file("reference"), statistics, allocation, path, limit_bytes, version, label)
        return verify.read_back(job.engine, path, Tuned.name, recipe=False)


def _calibration_cost(work: Workload) -> Cost:
    seconds = 20 + 1.2 * work.tokens * work.token_seconds + work.rounding_seconds * (0.5 if work.gpu else 8)
    shapes, tokens = work.shapes, len(held_out(work.tokens // work.length, work.length)) * work.length
    stored_bytes = sum(hessian_entries(block.matrices, tokens) for block in shapes.blocks)
    scratch_bytes = 2 * work.counts.hidden * (2 * work.tokens + len(shapes.blocks) * tokens) + stored_bytes // 2
    memory_bytes = calibration_footprint(shapes, tokens, work.length, eager=shapes.eager).planned_bytes(work)
    return Cost(stored_bytes, memory_bytes, seconds, scratch_bytes)


def _rounding_cost(work: Workload) -> Cost:
    seconds = 4 + work.copying_seconds + work.rounding_seconds * (0.3 if work.gpu else 2)
    return Cost(work.file_bytes, work.bounded(PYTHON_BYTES + LIBRARY_BYTES + rounding_bytes(work.shapes)), seconds)


REGISTERED = (
    Tuned(),
    JobKind(
        "calibrate",
        ("model", "corpus"),
        _calibrate,
        CalibrateResult,
        _calibration_cost,
        outputs=(paths.STATISTICS,),
        gpu=GpuUse.ONE,
        intermediate=True,
    ),
    JobKind("budget", ("model", "variant"), _resolve_budget, BudgetResult, trivial, local=True, restorable=True),
    JobKind(
        "allocate",
        ("model", "variant"),
        _allocate,
        AllocateResult,
        trivial,
        version=2,
        outputs=(paths.ALLOCATION,),
        local=True,
    ),
    JobKind(
        "tuned",
        ("model", "variant"),
        _round,
        FileResult,
        _rounding_cost,
        outputs=(paths.TUNED_GGUF,),
        format=GGUF,
        gpu=GpuUse.ONE,
    ),
)
