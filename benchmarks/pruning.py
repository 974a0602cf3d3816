"""Pruning by saliency against pruning by how often an expert is used, and against the files that keep all experts.

python -m benchmarks.pruning, in the folder of a finished run with a pruned stock variant and an evaluation set.

The rival is made as that variant was: with as many experts, and with an importance matrix of its own on the same text.
"""

import contextlib
import io
import os
from pathlib import Path

from quantmill import files
from quantmill.corpus import windows
from quantmill.evaluate import scoring
from quantmill.methods import stock
from quantmill.methods.transforms import reap
from quantmill.model import experts, folder
from quantmill.model.streamed import StreamedModel
from quantmill.records.experts import SaliencyResult
from quantmill.records.jobs import Manifest, Row
from quantmill.records.results import CorpusResult, Divergence, EngineResult, FileResult, WeightsResult
from quantmill.runtimes.llamacpp import converter, tools
from quantmill.runtimes.llamacpp.core import Engine
from quantmill.runtimes.llamacpp.runtime import open_scorers


def by_frequency(manifest: Manifest, row: Row, engine: Engine, scratch: Path) -> Path:
    """Make the row's file again, with the experts that most tokens went to."""
    ranking, left = next(spec for spec in manifest.jobs if spec.step == "saliency"), manifest.pruned_experts(row.file)
    text, used = ranking.parents["corpus"], ranking.link.load(SaliencyResult).blocks
    pruned, whole, matrix, made = (scratch / name for name in ("weights", "whole.gguf", "imatrix.gguf", "made.gguf"))
    assert left and row.variant and row.variant.type
    with folder.view(ranking.parents["weights"].load(WeightsResult), row.model, weights=True) as source:
        groups = experts.groups(folder.read_json(source / "config.json"))
        kept = {block: reap.choose(usage.tokens, left.kept, groups) for block, usage in used.items()}
        reap.write(StreamedModel(source, device="cpu"), kept, pruned, trust_remote_code=False)
    converter.convert(engine, pruned, whole)
    stock.importance_matrix(engine, whole, windows.load(text.artifact), text.load(CorpusResult).bos, matrix)
    tools.quantize(engine, whole, matrix, row.variant.type, made)
    return made


def main() -> None:
    manifest = Manifest.load()
    engine = Engine(manifest.jobs[0].link.load(EngineResult).request, int(os.environ.get("OMP_NUM_THREADS", 2)))
    pruned = next(row for row in manifest.rows if manifest.pruned_experts(row.file))
    name, job = next(iter(pruned.divergence.items()))
    parents = next(spec.parents for spec in manifest.jobs if spec.link == job)
    found = {
        row.name: (row.file.load(FileResult).bytes, dict(row.divergence[name].load(Divergence)))
        for row in manifest.rows[1:]
    }
    with files.scratch(pruned.file.artifact) as scratch, contextlib.redirect_stdout(io.StringIO()):
        path = by_frequency(manifest, pruned, engine, scratch)
        tokens = [window.tokens for window in windows.load(parents["corpus"].artifact)]
        with open_scorers(engine, path, len(tokens[0])) as runtimes:
            figures = scoring.score_variant(runtimes, tokens, parents["reference_scores"].artifact, engine.threads)
        found["by frequency"] = path.stat().st_size, figures
    for title, (size_bytes, own) in found.items():
        kld = f"{own['kld']:.4f} ± {own['kld_stderr']:.4f}"
        print(f"{title:16} {size_bytes / 1e6:7.1f} MB  KLD {kld}  top-1 {own['top1']:.1%}")


if __name__ == "__main__":
    main()
