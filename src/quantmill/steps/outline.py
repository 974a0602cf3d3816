"""Keep the reference's header, which the catalog's fit tables are computed from."""

from quantmill.engine import tables
from quantmill.engine.library import open_library
from quantmill.records.outline import Outline
from quantmill.steps.harness import Job, main


def run(job: Job) -> Outline:
    with open_library(job.engine.layout) as library:
        return tables.outline(library, job.file("reference"))[0]


if __name__ == "__main__":
    main(run)
