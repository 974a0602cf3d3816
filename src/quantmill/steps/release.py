"""Lay out the folders that are published."""

from quantmill.records.jobs import Manifest
from quantmill.records.release import Release
from quantmill.release import folders
from quantmill.steps.harness import Job, main


def run(job: Job) -> Release:
    manifest = Manifest.load()
    manifest.check(job.spec)
    with job.output() as top:
        top.mkdir()
        return folders.write(manifest, job.engine, top)


if __name__ == "__main__":
    main(run)
