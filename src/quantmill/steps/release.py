"""Lay out the folders that are published."""

from quantmill.jobs.harness import Job, main
from quantmill.records.jobs import Manifest
from quantmill.records.release import Release
from quantmill.release import folders


def run(job: Job) -> Release:
    manifest = Manifest.load()
    manifest.check(job.spec)
    with job.output() as top:
        top.mkdir()
        return folders.write(manifest, job.engine, top)


if __name__ == "__main__":
    main(run)
