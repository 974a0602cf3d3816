"""Pruning by saliency against pruning by how often an expert is used, and against fewer bits at the same size.

quantmill run --configfile benchmarks/pruning.yaml --until saliency reference_scores
python -m benchmarks.pruning PRUNED_TYPE WHOLE_TYPE

It takes the run's ranking and reference scores. All three files are static, so no importance matrix favours any.
"""

import os
import sys
from pathlib import Path

from benchmarks import scores
from quantmill import files
from quantmill.model import experts, folder
from quantmill.model.streamed import StreamedModel
from quantmill.records.experts import SaliencyResult
from quantmill.records.jobs import Manifest, Spec
from quantmill.records.results import EngineResult, WeightsResult
from quantmill.runtimes.llamacpp import converter, tools
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.sources.transforms import reap


def pruned(job: Spec, figure: str, engine: Engine, scratch: Path) -> Path:
    """Return the GGUF of what this job makes, with the experts that rank highest in one figure of their usage."""
    used = job.parents["saliency"].load(SaliencyResult).blocks
    with folder.view(job.parents["weights"].load(WeightsResult), job.key["model"], weights=True) as source:
        groups = experts.groups(folder.read_json(source / "config.json"))
        kept = {name: reap.choose(getattr(own, figure), job.settings["kept"], groups) for name, own in used.items()}
        reap.write(StreamedModel(source, device="cpu"), kept, scratch / "weights", trust_remote_code=False)
    converter.convert(engine, scratch / "weights", scratch / "pruned.gguf")
    return scratch / "pruned.gguf"


def main(pruned_type: str, whole_type: str) -> None:
    specs = Manifest.load().jobs
    jobs = {spec.step: spec for spec in reversed(specs)}
    engine = Engine(jobs["engine"].link.load(EngineResult).request, int(os.environ.get("OMP_NUM_THREADS", "2")))
    whole = jobs["convert"].link.artifact
    for title, figure in {"by saliency": "saliency", "not pruned": None, "by frequency": "tokens"}.items():
        with files.scratch(whole) as scratch:
            source = pruned(jobs["prune_experts"], figure, engine, scratch) if figure else whole
            tools.quantize(engine, source, None, pruned_type if figure else whole_type, path := scratch / "q.gguf")
            print(f"{title}: {path.stat().st_size / 1e6:.1f} MB", flush=True)
            for text, found in scores.by_corpus(engine, path, specs):
                kld = f"{found['kld']:.4f} ± {found['kld_stderr']:.4f}"
                print(f"  {text:10} KLD {kld}  top-1 {found['top1']:.1%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
