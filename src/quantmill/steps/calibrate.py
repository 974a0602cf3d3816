"""Walk the model's layers, and measure what every tuned variant of it needs."""

from quantmill import files
from quantmill.corpus import windows
from quantmill.jobs.harness import Job, main
from quantmill.model import folder
from quantmill.records.jobs import Manifest
from quantmill.records.results import CalibrateResult, CorpusResult, FileResult, WeightsResult
from quantmill.schema import fingerprint


def run(job: Job) -> CalibrateResult:
    from quantmill.methods.tuned import making  # torch reads its thread count, which `main` sets, on import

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
        )


if __name__ == "__main__":
    main(run)
