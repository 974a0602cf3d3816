"""This finds how much of a file's KLD on each kind of text comes from its feed-forward matrices.

python -m benchmarks.parts VARIANT..., in the folder of a finished run of one model.

Those matrices of each variant are put into the reference, and the result is scored as the variant was.
"""

import contextlib
import io
import os
import sys
from pathlib import Path

from quantmill import files, paths
from quantmill.corpus import windows
from quantmill.evaluate import scoring
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import tables
from quantmill.runtimes.llamacpp.core import Engine
from quantmill.runtimes.llamacpp.library import open_library
from quantmill.runtimes.llamacpp.runtime import open_scorers


def graft(engine: Engine, reference: Path, variant: Path, target: Path) -> int:
    """Write the reference with the variant's feed-forward tensors, and return their bytes.

    The norm before them is taken too, since it holds the inverse of their fold.
    """
    with open_library(engine.layout) as library:
        taken = {tensor.name: tensor for tensor in tables.tensors(library, variant) if ".ffn_" in tensor.name}
        stored = {tensor.name: tensor for tensor in tables.tensors(library, reference)} | taken
        placed = tables.start_file(library, reference, target, {name: own.kind for name, own in stored.items()})
    with target.open("r+b") as file:
        for tensor in placed:
            file.seek(tensor.offset)
            file.write(stored[tensor.name].read_bytes(0, tensor.rows * tensor.matrices))
    return sum(tensor.size_bytes for tensor in taken.values())


def main(*names: str) -> None:
    jobs, rows = Manifest.load().jobs, Catalog.load(Path(paths.CATALOG_JSON)).variants
    links = {spec.step: spec.link for spec in jobs}
    engine = Engine(links["engine"].load(EngineResult).request, int(os.environ.get("OMP_NUM_THREADS", "2")))
    for row in (row for row in rows if row.name in names):
        with files.scratch(links["convert"].artifact) as scratch:
            size_bytes = graft(engine, links["convert"].artifact, Path(str(row.path)), path := scratch / "graft.gguf")
            print(f"{row.name}: its feed-forward tensors take {size_bytes / 1e6:.1f} MB", flush=True)
            for scores in (spec for spec in jobs if spec.step == "reference_scores"):
                tokens = [window.tokens for window in windows.load(scores.parents["corpus"].artifact)]
                with contextlib.redirect_stdout(io.StringIO()), open_scorers(engine, path, len(tokens[0])) as runtimes:
                    kld = scoring.score_variant(runtimes, tokens, scores.link.artifact, engine.threads)["kld"]
                whole = row.divergence[text := scores.key["corpus"]].kld
                print(f"  {text:10} KLD {kld:.4f} of the file's {whole:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
