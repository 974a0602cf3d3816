"""Draw a corpus's documents from its files and datasets. This does not depend on a model."""

import platform

from quantmill import files
from quantmill.config.models import Corpus
from quantmill.corpus import sampling
from quantmill.jobs.harness import Job, main
from quantmill.records.results import DocumentsResult


def run(job: Job) -> DocumentsResult:
    corpus = Corpus.model_validate(job.spec.settings["corpus"])
    with job.output() as path:
        sampling.save(sampling.draw(corpus, job.spec.settings["commits"]), path)
        return DocumentsResult(sha256=files.sha256(path), python=platform.python_version())


if __name__ == "__main__":
    main(run)
