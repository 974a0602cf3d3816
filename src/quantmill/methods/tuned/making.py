"""This module calibrates a model and writes tuned files, with an engine for the header and the codebook types."""

from collections.abc import Sequence
from pathlib import Path

from quantmill.methods.tuned import budget
from quantmill.methods.tuned.building import Builder
from quantmill.methods.tuned.statistics import Statistics
from quantmill.quant.codebooks import CODEBOOK_GRIDS
from quantmill.quant.grids import GRIDS, Grid
from quantmill.quant.precision import usual_device
from quantmill.records.allocation import Allocation
from quantmill.records.results import CalibrateResult
from quantmill.runtimes.llamacpp import encoder, tables
from quantmill.runtimes.llamacpp.core import Engine
from quantmill.runtimes.llamacpp.library import Library, open_library


def calibrate(
    engine: Engine,
    source: Path,
    reference: Path,
    windows: Sequence[Sequence[int]],
    folder: Path,
    *,
    trust_remote_code: bool = False,
    max_memory_bytes: int | None = None,
    version: int = 2,
) -> CalibrateResult:
    """Write the statistics of the GGUF `reference`, which was converted from the folder `source`, into `folder`."""
    from quantmill.methods.tuned.calibration import Calibration  # `write` has no use for transformers.
    from quantmill.model.streamed import StreamedModel

    model = StreamedModel(source, trust_remote_code=trust_remote_code, device=usual_device(), exact=False)
    with open_library(engine.layout, engine.threads) as library:
        tensors, grids = tables.tensors(library, reference), _grids(library, engine.threads, version)
        quantized = budget.quantized_names(engine, reference, tensors)
        calibration = Calibration(model, tensors, quantized, windows, grids, folder, max_memory_bytes)
        calibration.run()
    tokens = len(windows) * len(windows[0])
    return CalibrateResult(tokens=tokens, held_out_tokens=calibration.held_out_tokens, device=model.device)


def write(
    engine: Engine,
    reference: Path,
    statistics: Statistics,
    allocation: Allocation,
    output: Path,
    max_memory_bytes: int | None = None,
    version: int = 2,
    label: str | None = None,
) -> None:
    """Write the tuned file. Its header names the recipe `label`, or else the one that is named after its main type."""
    kinds = {name: choice.type for name, choice in allocation.tensors.items()}
    compensated = {name for name, choice in allocation.tensors.items() if choice.rounding == "compensated"}
    with open_library(engine.layout, engine.threads) as library:
        grids = _grids(library, engine.threads, version)
        builder = Builder(statistics, grids, compensated, allocation.folds, usual_device(), max_memory_bytes)
        builder.write(tables.tensors(library, reference), tables.start_file(library, reference, output, kinds, label))


def _grids(library: Library, threads: int, version: int) -> dict[str, Grid]:
    return GRIDS | (CODEBOOK_GRIDS if version > 1 else encoder.grids(library, threads))
