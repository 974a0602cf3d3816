"""With `format: gguf`, a method's scales are folded into the model, and llama-quantize rounds the result."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from quantmill import files, paths
from quantmill.config.expansion import Variant
from quantmill.config.methods import Combination
from quantmill.config.variants import VariantEntry
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.jobs.costs import Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.tokenizers import source_tokenizer
from quantmill.methods import awq, reference, sinq, stock
from quantmill.methods.safetensors.jobs import open_quantizer, quantizing_bytes
from quantmill.methods.safetensors.method import SafetensorsMethod
from quantmill.methods.statistics import add_calibration
from quantmill.model import walkable
from quantmill.records.allocation import FOLDED_KEY
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.records.results import FileResult
from quantmill.runtimes.llamacpp import converter, gguf_files

if TYPE_CHECKING:
    from quantmill.jobs.graph import PlannedModel


_log = logging.getLogger(__name__)

_TYPES_BY_BITS = {2: "Q2_K", 3: "Q3_K_M", 4: "Q4_K_M", 5: "Q5_K_M", 6: "Q6_K", 8: "Q8_0"}
_LIMIT = 0.05  # The logits may differ by this much, because the scaled weights are rounded to 16 bits again.


class Folded(stock.Stock):
    keys = ("bits", "type", "fold", "raise_unreached", "max_memory")

    def __init__(self, method: SafetensorsMethod) -> None:
        self.name, self.bits, self._calibrated = method.name, method.bits, method.calibrated

    def check_entry(self, entry: VariantEntry) -> None:
        entry.require_folding(f"{self.name} with `format: gguf`")
        if entry.bits and entry.type:
            raise ValueError("bits and type both choose the GGUF type; remove one")

    def check_model(self, variant: Variant, pin: ModelPin) -> None:
        walkable.check(pin)

    def can_be_static(self, word: str) -> bool:
        return False

    def expand(self, entry: VariantEntry) -> Iterator[Combination]:
        for kind in [*map(str.upper, entry.type)] or [_TYPES_BY_BITS[bits] for bits in entry.bits or [4]]:
            fields = {"type": kind, "fold": True, "raise_unreached": entry.raise_unreached}
            yield Combination(f"{self.name}-{kind}", kind, fields, self._calibrated)

    def add_jobs(self, model: "PlannedModel", variant: Variant) -> dict[str, Link]:
        name = f"{variant.calibration or ''}@{self.name}"  # No name in a config has an @.
        inputs = {"weights": model.walkable(), **model.calibration(variant), **model.proven}
        if variant.calibration:
            inputs["statistics"] = add_calibration(model, variant)
        folded = model.add("fold", [name], {"method": self.name}, **inputs)
        return {
            "file": stock.add_recipe(model, variant, model.proven | {"reference": folded}, name),
            "statistics": folded,
        }


def _fold(job: Job) -> FileResult:
    """Fold a method's scales into a model, prove that it computes the same, and convert it to an unquantized GGUF."""
    from quantmill.evaluate import parity

    with open_quantizer(job) as quantizer, job.output() as path, files.local_scratch(job.spec.link.artifact) as scratch:
        folder = scratch / job.spec.key["model"]
        built = quantizer.fold(folder)
        error = parity.typical(parity.logit_errors(quantizer.model.logits(quantizer.probe), built.logits))
        _log.info("%s parameters were scaled, and the logits differ by %.2f%%", built.folded, 100 * error)
        if not (built.folded and error <= _LIMIT):
            raise QuantmillError("no scales can be folded into this model without changing it; use `tuned`")
        kind = converter.convert(job.engine, folder, path)
        with source_tokenizer(job) as tokenizer:
            reference.settle(job.engine, path, path, tokenizer)
        # llama-quantize copies the key into each file.
        gguf_files.rewrite(job.engine, path, path, {FOLDED_KEY: True})
        return verify.read_back(job.engine, path, kind)


def _cost(work: Workload) -> Cost:
    seconds = 20 + 5 * work.copying_seconds
    return Cost(work.file_bytes, quantizing_bytes(work), seconds, work.file_bytes)


REGISTERED = (
    *map(Folded, (*awq.REGISTERED, *sinq.REGISTERED)),
    JobKind(
        "fold",
        ("model", "corpus"),
        _fold,
        FileResult,
        _cost,
        outputs=(paths.FOLDED_GGUF,),
        gpu=GpuUse.ONE,
        intermediate=True,
    ),
)
