"""This finds how much of a file's KLD on each kind of text comes from its feed-forward matrices.

python -m benchmarks.parts VARIANT..., in the folder of a finished run of one model.

Those matrices of each variant are put into the reference, and the result is scored as the variant was.
"""

import os
import sys
from pathlib import Path

from benchmarks import scores
from quantmill import files, paths
from quantmill.methods.tuned.building import copy_tensor
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import tables
from quantmill.runtimes.llamacpp.core import Engine
from quantmill.runtimes.llamacpp.library import open_library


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
            copy_tensor(stored[tensor.name], tensor, file)
    return sum(tensor.size_bytes for tensor in taken.values())


def main(*names: str) -> None:
    jobs, rows = Manifest.load().jobs, Catalog.load(Path(paths.CATALOG_JSON)).variants
    links = {spec.step: spec.link for spec in jobs}
    engine = Engine(links["engine"].load(EngineResult).request, int(os.environ.get("OMP_NUM_THREADS", "2")))
    for row in (row for row in rows if row.name in names):
        with files.scratch(links["convert"].artifact) as scratch:
            size_bytes = graft(engine, links["convert"].artifact, Path(str(row.path)), path := scratch / "graft.gguf")
            print(f"{row.name}: its feed-forward tensors take {size_bytes / 1e6:.1f} MB", flush=True)
            for text, found in scores.by_corpus(engine, path, jobs):
                print(f"  {text:10} KLD {found['kld']:.4f} of the file's {row.divergence[text].kld:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
