"""This module registers `tuned` with `format: mlx`, and its jobs. Each job imports torch only when it runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from quantmill import files, paths
from quantmill.config.expansion import Scheme, Variant
from quantmill.config.methods import MLX, Combination
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import VariantEntry
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy
from quantmill.formats import mlx_families
from quantmill.formats.mlx_families import LEAST_BPW, MOST_BPW
from quantmill.jobs.costs import Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.methods.mlx import memory
from quantmill.methods.safetensors.method import PROBE_TOKENS, SafetensorsMethod, scheme_of
from quantmill.model import folder, walkable
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.records.mlx import MlxSensitivityResult
from quantmill.records.results import FileResult
from quantmill.schema import fingerprint

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel
    from quantmill.jobs.sizes import SizedModel
    from quantmill.methods.safetensors.rounding import Rounded, Unrounded

BITS = (2, 3, 4, 5, 6, 8)


class TunedMlx(SafetensorsMethod):
    name, format, for_vllm = "tuned", MLX, False
    targets, target_example = ("bpw", "size"), "bpw: 4.5"
    keys = (*targets, "keep", "fold", "max_memory")
    calibrated = needs_hessians = True

    def check_entry(self, entry: VariantEntry) -> None:
        if any(entry.keep.values()):
            raise ValueError("an MLX variant cannot keep a tensor at a GGUF type; give `keep` a list of patterns")
        if entry.bpw and min(entry.bpw) <= LEAST_BPW:
            raise ValueError(f"bpw: MLX's smallest matrices take {LEAST_BPW} bits for each weight; ask for more")

    def check_model(self, variant: Variant, pin: ModelPin) -> None:
        if pin.is_gguf:
            raise QuantmillError("an MLX variant is made from a model's safetensors; name those in place of the GGUF")
        mlx_families.family(folder.read_json(folder.locate(pin, ["config.json"]) / "config.json"))
        walkable.check(pin, "use `method: stock`, whose GGUF a Mac runs too")
        if (hidden := pin.shape.hidden_size or 0) % min(mlx_families.GROUPS):
            raise QuantmillError(f"a hidden size of {hidden} does not divide into MLX's groups of 32; use a GGUF")

    def caution(self, variant: Variant, pin: ModelPin) -> str | None:
        from quantmill.runtimes import mlx_runner

        return None if mlx_runner.installed_version() else f"it will not be checked, as {mlx_runner.NOT_INSTALLED}"

    def expand(self, entry: VariantEntry) -> Iterator[Combination]:
        common = {"method": self.name, "format": MLX, "keep": list(entry.keep), "fold": entry.fold}
        targets = [(f"{bits:g}bpw", {"bpw": bits}) for bits in entry.bpw]
        for word, target in targets + [
            ("".join(size.split()), {"size_bytes": parse_bytes(size)}) for size in entry.size
        ]:
            fields = {"scheme": Scheme.model_validate(common | target), "fold": entry.fold}
            yield Combination(f"{self.name}-{MLX}-{word}", word, fields, calibrated=True)

    def add_jobs(self, model: "PlannedModel", variant: Variant, **inputs: Link) -> dict[str, Link]:
        """Add the jobs. Variants that differ only in their budgets share one measurement of the matrices."""
        settings, weights = scheme_of(variant).model_dump(exclude_defaults=True), model.walkable()
        common = {key: value for key, value in settings.items() if key not in ("bpw", "size_bytes")}
        parents = model.calibration(variant) | {"weights": weights}
        measured = model.add("mlx_sensitivity", [f"{variant.calibration}@{fingerprint(common)[:8]}"], common, **parents)
        file = model.add("mlx", [variant.name], settings, **parents, sensitivity=measured)
        reload = model.add("reload", [variant.name], file=file, weights=weights)
        return {"file": file, "reload": reload, "statistics": measured}

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        scheme = scheme_of(variant)
        asked_bytes = scheme.size_bytes or int((scheme.bpw or 0) * model.parameters / 8)
        return asked_bytes if scheme.keep else min(asked_bytes, int(MOST_BPW * model.parameters / 8))

    def smallest_bytes(self, model: "SizedModel", variant: Variant) -> int:
        return anatomy.mlx_sizes(model.outline, LEAST_BPW).file_bytes if model.outline else 0

    def round(self, scheme: Scheme, given: "Unrounded") -> "Rounded":
        import torch

        from quantmill.methods.safetensors import rounding
        from quantmill.quant.uniform import Scales

        pieces = given.weights.split(memory.rows_at_once(given.weights), 1)
        parts = [rounding.compensated(piece, given.grid, given.factor) for piece in pieces]
        scales = Scales(*(torch.cat(arrays, 1) for arrays in zip(*(part.scales for part in parts), strict=True)))
        return rounding.Rounded(given.grid, torch.cat([part.levels for part in parts], 1), scales)


def _measure(job: Job) -> MlxSensitivityResult:
    """Measure what each matrix of an MLX variant loses with each number of bits."""
    from quantmill.methods.mlx import measuring
    from quantmill.methods.safetensors import source

    with source.builder(job) as given, job.output() as path, files.scratch(Path(job.spec.link.artifact)) as scratch:
        return measuring.measure(given, scratch, path)


def _make(job: Job) -> FileResult:
    """Quantize a model into a folder for mlx-lm."""
    from quantmill.methods.mlx import building
    from quantmill.methods.safetensors import source

    with source.builder(job) as given, job.output() as path:
        chosen = building.allocate(job.result("sensitivity", MlxSensitivityResult), given.scheme)
        return building.build(given, chosen, job.file("sensitivity"), path)


def _cost(work: Workload, *, backward: bool) -> Cost:
    memory_bytes = memory.footprint(work.shapes, work.length or PROBE_TOKENS, backward=backward).planned_bytes(work)
    seconds = 20 + 2 * work.tokens * work.token_seconds + work.rounding_seconds * (0.3 if work.gpu else 2)
    hidden_bytes = 2 * work.tokens * work.counts.hidden
    if backward:
        return Cost(2 * work.counts.hidden**2, memory_bytes, seconds, hidden_bytes * (len(work.shapes.blocks) + 3))
    return Cost(work.file_bytes, memory_bytes, seconds + work.copying_seconds, 2 * hidden_bytes)


REGISTERED = (
    TunedMlx(),
    JobKind(
        "mlx_sensitivity",
        ("model", "corpus"),
        _measure,
        MlxSensitivityResult,
        lambda work: _cost(work, backward=True),
        outputs=(paths.MLX_MOMENTS,),
        gpu=GpuUse.ONE,
    ),
    JobKind(
        "mlx",
        ("model", "variant"),
        _make,
        FileResult,
        lambda work: _cost(work, backward=False),
        outputs=(paths.MLX,),
        format=MLX,
        gpu=GpuUse.ONE,
    ),
)
