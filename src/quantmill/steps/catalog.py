"""Compile the records into the catalog."""

from quantmill import paths
from quantmill.catalog import writing
from quantmill.errors import QuantmillError
from quantmill.records.jobs import Manifest
from quantmill.records.results import CatalogResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> CatalogResult:
    manifest = Manifest.load()
    if manifest.jobs[-1].link != job.spec.link:
        raise QuantmillError(f"{paths.MANIFEST} is from another config; run the workflow again")
    writing.write(manifest)
    return CatalogResult(rows=len(manifest.rows))


if __name__ == "__main__":
    main(run)
