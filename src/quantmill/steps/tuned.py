"""Round the reference as its allocation says. The file gets its name only after it has been read back."""

from quantmill.config.variants import TUNED
from quantmill.evaluate import verify
from quantmill.jobs.harness import Job, main
from quantmill.methods.tuned.statistics import Statistics
from quantmill.records.allocation import Allocation
from quantmill.records.jobs import Manifest
from quantmill.records.results import FileResult


def run(job: Job) -> FileResult:
    from quantmill.methods.tuned import making  # torch reads its thread count, which `main` sets, on import

    statistics, allocation = Statistics.load(job.file("statistics")), Allocation.load(job.file("allocation"))
    limit_bytes = Manifest.load().max_memory_bytes(job.spec.link)
    with job.output() as path:
        making.write(job.engine, job.file("reference"), statistics, allocation, path, limit_bytes)
        return verify.read_back(job.engine, path, TUNED, recipe=False)


if __name__ == "__main__":
    main(run)
