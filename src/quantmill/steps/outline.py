"""Keep the reference's header, which the catalog's fit tables are computed from."""

from quantmill.fit.anatomy import anatomy
from quantmill.jobs.harness import Job, main
from quantmill.records.outline import Outline
from quantmill.runtimes.llamacpp import tables
from quantmill.runtimes.llamacpp.library import open_library


def run(job: Job) -> Outline:
    with open_library(job.engine.layout) as library:
        outline = tables.outline(library, job.file("reference"))[0]
    anatomy(outline)  # what it refuses then fails this row, and not the catalog
    return outline


if __name__ == "__main__":
    main(run)
