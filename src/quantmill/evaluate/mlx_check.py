"""This measurement loads each MLX variant in mlx-lm, and compares its logits with those before saving."""

from collections.abc import Iterator, Sequence
from typing import Any

from quantmill import text
from quantmill.config.methods import MLX
from quantmill.jobs.costs import TORCH_BYTES, Cost, Workload
from quantmill.jobs.graph import PlannedFile
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import HeaderUse, JobKind
from quantmill.jobs.measurement import Measurement
from quantmill.records.catalog import Entry, Flag
from quantmill.records.jobs import Manifest, Row, Spec
from quantmill.records.mlx import MlxCheck
from quantmill.records.results import FileResult
from quantmill.runtimes import mlx_runner
from quantmill.system import devices

_FEWEST_TOKENS, _MOST_TOKENS = 4, 32
_PRODUCTS = 3e11  # A large model gets fewer tokens, so that the check takes about this many products.
_PRODUCTS_PER_SECOND = 1e9
_GROWTH = 1.5  # The file takes up to this much more memory with its scales in float32.
_LIMIT = 0.02


class MlxMeasurement(Measurement):
    name = "mlx_lm"

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        if file.backend.format != MLX:
            return {}
        return {self.name: [file.add("mlx_check", [], file=file.inputs["file"])]}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        found = (next((link.find(MlxCheck) for link in getattr(row, self.name, ())), None) for row in rows)
        return [{self.name: check} for check in found]

    def flags(self, entry: Entry) -> Iterator[Flag]:
        if entry.mlx_lm and not entry.mlx_lm.loaded:
            yield Flag(code="not-loaded", message=f"it was never loaded in mlx-lm, as {entry.mlx_lm.reason}")

    def columns(self, entry: Entry) -> dict[str, Any]:
        return {"mlx_lm.loaded": entry.mlx_lm.loaded} if entry.mlx_lm else {}

    def tables(self, entries: Sequence[Entry]) -> list[text.Table]:
        rows = [
            [entry.name, f"{check.version} on a {check.device}", str(check.tokens), f"{check.logit_error or 0:.3%}"]
            if check.loaded
            else [entry.name, "no", "", ""]
            for entry in entries
            if (check := entry.mlx_lm)
        ]
        note = (
            "The other figures of an MLX variant were measured in transformers, on its unpacked weights. "
            "The logit error sets mlx-lm's output against that of those weights."
        )
        titles = ["Variant", "Loaded in mlx-lm", "Tokens", "Logit error"]
        return [text.Table("MLX variants", [titles, *rows], (0, 1), [note])] if rows else []


def _tokens(parameters: float) -> int:
    return max(_FEWEST_TOKENS, min(_MOST_TOKENS, int(_PRODUCTS / parameters)))


def _needed_bytes(file_bytes: int) -> int:
    return TORCH_BYTES + int(_GROWTH * file_bytes)


def _obstacle(file: FileResult) -> str | None:
    if not mlx_runner.installed_version():
        return mlx_runner.NOT_INSTALLED
    if (needed_bytes := _needed_bytes(file.bytes)) > devices.ram_bytes():
        return f"mlx-lm holds the whole file, which needs {text.memory(needed_bytes)} of memory"
    return None


def _check(job: Job) -> MlxCheck:
    """Load an MLX variant in mlx-lm, and check it against the model that was saved."""
    from quantmill.evaluate import reload_check

    file, version = job.result("file", FileResult), mlx_runner.installed_version()
    if reason := _obstacle(file):
        return MlxCheck(loaded=False, version=version, reason=reason)
    assert file.probe
    count = min(len(file.probe.tokens), _tokens(file.parameters))
    before = file.probe.model_copy(update={"logits": file.probe.logits[:count]})
    logits, device = mlx_runner.logits(job.file("file"), before.tokens[:count])
    error = reload_check.checked_error(before, logits[:, :: before.stride], _LIMIT, "mlx-lm")
    return MlxCheck(loaded=True, version=version, device=device, tokens=count, logit_error=error)


def _holds(_manifest: Manifest, spec: Spec) -> bool:
    """A check that was left out for want of mlx-lm is made once that is installed."""
    return bool(spec.link.load(MlxCheck).version or not mlx_runner.installed_version())


def _cost(work: Workload) -> Cost:
    if not mlx_runner.installed_version() or (needed_bytes := _needed_bytes(work.file_bytes)) > work.machine.ram_bytes:
        return Cost(0, TORCH_BYTES, 5)
    products = _tokens(work.counts.parameters) * work.counts.active
    return Cost(0, needed_bytes, 10 + work.copying_seconds + products / _PRODUCTS_PER_SECOND)


REGISTERED = (
    MlxMeasurement(),
    JobKind(
        "mlx_check",
        ("model", "variant"),
        _check,
        MlxCheck,
        _cost,
        most_cores=1,
        reads_header=lambda _: HeaderUse.ARCHITECTURE,
        holds=_holds,
    ),
)
