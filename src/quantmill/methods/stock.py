"""`stock`: llama.cpp's own importance matrix and recipes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from quantmill.config.gguf_types import BLIND_BITS, FLOAT_TYPES
from quantmill.corpus.windows import Window
from quantmill.errors import QuantmillError
from quantmill.model.stored import HEAD
from quantmill.records.results import FileResult
from quantmill.runtimes.llamacpp import importance, tables, tools
from quantmill.runtimes.llamacpp.core import Engine
from quantmill.runtimes.llamacpp.library import open_library

_BLIND_TYPE = "Q4_K"


def importance_matrix(
    engine: Engine, model: Path, windows: Sequence[Window], bos: int | None, output: Path
) -> list[str]:
    """Returns any warnings. llama-imatrix reads text, not tokens, and cuts it into chunks by itself.

    Where the model has a BOS, the tool writes it over the first token of each chunk, so the text carries none and a
    newline stands in for it. The tool refuses fewer than two chunks and drops a short last one, so some text is
    repeated after the end, where `chunks` keeps it from being read.
    """
    texts = [window.text for window in windows]
    text = ("" if bos is None else "\n").join(texts + (texts * 3)[: 2 + len(texts) // 8])
    tools.imatrix(engine, model, text, output, chunks=len(windows), length=len(windows[0].tokens))
    with open_library(engine.layout) as library:
        mended, covered = importance.mend(library, output), importance.unreached(library, output)
        blocks = {tensor.name.split(".")[1] for tensor in tables.tensors(library, model) if tensor.name[:4] == "blk."}
    warnings = []
    if mended:
        warnings.append(f"{len(mended)} tensors, such as {mended[0]}, have blocks of zero importance, which is raised")
    if partial := [name for name, experts in covered.items() if experts]:
        warnings.append(f"calibration missed experts in {len(partial)} tensors, such as {partial[0]}; use more text")
    if idle := sorted(blocks - {name.split(".")[1] for name in covered}):
        warnings.append(f"calibration never ran block {', '.join(idle)}, as happens to a prediction layer")
    return warnings


class Departures(NamedTuple):
    """From the recipe."""

    pins: dict[str, str]
    raised: list[str]
    unreached: dict[str, list[int]]

    def confirmed(self, made: FileResult) -> FileResult:
        """llama-quantize ignores a pattern without a word in several cases."""
        for name, pinned in self.pins.items():
            found = made.tensor_types[name]
            if found not in (pinned, "F32") and (pinned == "BF16" or tools.bits(found) < BLIND_BITS):
                raise QuantmillError(f"engine: llama-quantize ignored --tensor-type for {name}; use another version")
        return made.model_copy(update={"raised_tensors": self.raised, "unreached_experts": self.unreached})


def quantize(
    engine: Engine,
    model: Path,
    reference: FileResult,
    matrix: Path | None,
    kind: str,
    output: Path,
    *,
    grow: bool = False,
    raise_unreached: bool = True,
) -> Departures:
    """By the recipe, except where it would round blindly to few bits, or F16 would overflow."""
    again, covered, raised = not set(reference.tensor_types.values()) <= set(FLOAT_TYPES), {}, {}
    if matrix:
        with open_library(engine.layout) as library:
            covered = importance.unreached(library, matrix)
        blind = {
            name
            for name, old in reference.tensor_types.items()
            if name.endswith(".weight") and name != HEAD and "token_embd" not in name
            if (raise_unreached and covered[name] if name in covered else old != "F32" or reference.type == "F32")
        }
        for name, (old, new) in tools.changes(engine, model, kind, with_imatrix=True).items() if blind else ():
            if name in blind and tools.bits(new) < BLIND_BITS and not tools.stays(old, new):
                raised[name] = old if tools.stays(old, _BLIND_TYPE) else _BLIND_TYPE
    pins = raised | dict.fromkeys(reference.wide_tensors if kind not in ("BF16", "F32") else (), "BF16")
    tools.quantize(engine, model, matrix, kind, output, again=again, grow=grow, pins=pins)
    return Departures(pins, list(raised), {name: experts for name, experts in covered.items() if experts})
