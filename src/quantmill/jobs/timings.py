"""Each job notes how long it took, so that the estimates of later jobs of its step can be corrected."""

from contextlib import suppress
from pathlib import Path

from quantmill import files
from quantmill.records.jobs import Link
from quantmill.schema import Strict


class JobTiming(Strict):
    fingerprint: str
    seconds: float
    threads: int
    gpu: bool


def save(job: Link, seconds: float, threads: int, *, gpu: bool) -> None:
    timing = JobTiming(fingerprint=job.fingerprint, seconds=seconds, threads=threads, gpu=gpu)
    with suppress(OSError):  # The job's result stands without it.
        files.write_text(_path(job), timing.model_dump_json())


def load(job: Link) -> JobTiming | None:
    """Return the timing of this very job. It lies among the logs, which users may delete."""
    with suppress(OSError, ValueError):
        timing = JobTiming.model_validate_json(_path(job).read_bytes())
        return timing if timing.fingerprint == job.fingerprint else None
    return None


def _path(job: Link) -> Path:
    return Path(f"{job.log}.timing")
