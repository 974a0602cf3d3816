"""Compile the records into the catalog."""

from quantmill.catalog import writing
from quantmill.jobs.harness import Job, main
from quantmill.records.jobs import Manifest
from quantmill.records.results import CatalogResult


def run(job: Job) -> CatalogResult:
    manifest = Manifest.load()
    manifest.check(job.spec)
    writing.write(manifest)
    return CatalogResult(rows=len(manifest.rows))


if __name__ == "__main__":
    main(run)
