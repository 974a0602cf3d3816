"""The harness runs one job: it reads the command line, opens the log, and records the success or the failure."""

import argparse
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantmill import files, paths
from quantmill.errors import QuantmillError, one_line
from quantmill.jobs import gpu_check, progress, timings
from quantmill.jobs.backend import Backend, backend_for
from quantmill.records import file_history, integrity
from quantmill.records.headers import Edits
from quantmill.records.jobs import Manifest, Result, Spec
from quantmill.records.results import EngineRequest, EngineResult
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.schema import Strict
from quantmill.system import devices, disks, locks, slurm

_log = logging.getLogger(__name__)

# The first is for GNU's OpenMP, which torch and a built engine use, and the second for LLVM's and Intel's.
SHORT_SPIN = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "100us"}


@dataclass
class Job:
    spec: Spec
    threads: int
    gpus: int = 0  # The job takes this many GPUs for itself. With 0 it keeps all that it sees.

    @cached_property
    def engine(self) -> Engine:
        manifest = Manifest.load() if Path(paths.MANIFEST).exists() else None
        parent = self.spec.parents["engine"]
        if manifest and (asked := next((spec for spec in manifest.jobs if spec.link == parent), None)):
            request = EngineRequest.model_validate(asked.settings)
            if asked is not manifest.jobs[0]:
                _check_held(request, self.spec.key.get("model", "MODEL"))
            if locks.on_node():
                return Engine(provision.for_node(request), self.threads)
        return Engine(self.result("engine", EngineResult).request, self.threads)

    @property
    def backend(self) -> Backend:
        """Return the backend that runs the job's `file` parent."""
        return backend_for(self.spec.parents["file"].kind.format)

    def result(self, parent: str, kind: type[Result]) -> Result:
        return self.spec.parents[parent].load(kind)

    def file(self, parent: str) -> Path:
        return self.spec.parents[parent].artifact

    @cached_property
    def edits(self) -> Edits:
        """Return the edits to the headers of the job's model."""
        return Manifest.load().edits[self.spec.key["model"]]

    @contextmanager
    def output(self) -> Iterator[Path]:
        """Yield a path to write the job's file to. It takes the place of an earlier file only if the block succeeds."""
        artifact = self.spec.link.artifact
        files.sweep(artifact)
        with files.staged(artifact) as part:
            yield part
            if artifact.is_dir():  # A folder cannot be renamed over another.
                files.discard(artifact)


def _check_held(request: EngineRequest, model: str) -> None:
    """Refuse an earlier engine that has been replaced where it was, as its results would carry the wrong name."""
    config = request.config
    if config.git or (config.source and provision.is_ready(provision.decide_cuda(request))):
        return
    with suppress(QuantmillError):
        if provision.local_identity(config) == request.identity:
            return
    raise QuantmillError(
        f"the engine that made {model} is no longer {config.path or config.source or 'the packaged one'}; put it back, "
        f"or make the model anew on the config's engine with `quantmill lock --move {model}`"
    )


def run(job: Job) -> Strict:
    """Do the job in this process and write its record, once its parents' files are seen to be as they were written."""
    link = job.spec.link
    for parent in job.spec.parents.values():
        if not file_history.only_copy(parent) and (damage := integrity.changed_file(parent, parent.stored())):
            raise QuantmillError(f"{damage}; use `quantmill run` again, which makes it anew")
    result = job.spec.kind.run(job)
    if link.artifacts and link.artifact.is_file() and (digest := getattr(result, "sha256", None)):
        files.remember(link.artifact, digest)
    parents = Manifest.load().parents_of(job.spec) if job.spec.kind.after_all else job.spec.parents.values()
    job.spec.save(result, integrity.hashes(link), parents)
    for share in (parent for parent in parents if parent.kind.share and not link.kind.share):
        files.remove(share.artifact)
    return result


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("spec", type=Spec.model_validate_json)
    job = Job(**vars(parser.parse_args()))
    link = job.spec.link
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # In huge pages, torch's large tensors fault far less often.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(job.threads)
    if not job.spec.kind.exclusive:  # A speed is measured with the settings that users run the file with.
        os.environ |= polite_waiting(os.environ)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        locks.end_with_run()
        shared = devices.gpu_ids() if job.gpus and not locks.on_node() else []
        with locks.claim_job(link.record), locks.claim_gpus(shared, job.gpus):
            _log_to(Path(link.log))
            for path in (link.record, link.failure):
                files.sweep(Path(path))
            link.fail("the job was stopped before it finished, by a signal or for lack of memory; run again")
            gpu_check.before_job(job.spec)
            start = time.monotonic()
            with slurm.node_disk(link.fingerprint):
                result = run(job)
            timings.save(link, time.monotonic() - start, job.threads, gpu=bool(job.gpus))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        _log.info("The job failed.", exc_info=error)
        message = _explain(error, link.log).removeprefix(f"{link.step}: ")  # Whoever shows it names the step.
        print(f"error: {link.title}: {message}", file=sys.stderr)
        with suppress(OSError):
            link.fail(message)
        sys.exit(1)
    for warning in getattr(result, "warnings", ()):
        print(f"warning: {warning}", file=sys.stderr)


def polite_waiting(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make an idle OpenMP thread sleep soon, unless the user has chosen how threads wait.

    By default it spins for milliseconds. On a shared machine it then holds the core that the thread it awaits needs.
    """
    return {} if environment.keys() & {"OMP_WAIT_POLICY", *SHORT_SPIN} else SHORT_SPIN


def _log_to(path: Path) -> None:
    """Send all output to the log, except for `sys.stderr`, which is for progress and errors."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if progress.is_shown():
        sys.stderr = progress.Stream(os.dup(2), str(path))
    else:
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    with path.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout = os.fdopen(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
    logger = logging.getLogger("quantmill")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.propagate = False  # A library may give the root logger a handler for standard error.
    logging.raiseExceptions = False  # A full disk is for the job's own writes to report.


def _explain(error: Exception, log: str) -> str:
    full_disk = disks.explain_full(error)  # This goes first, since a reader's own error may wrap it.
    if full_disk or isinstance(error, QuantmillError):
        return full_disk or str(error)
    if isinstance(error, OSError):
        return f"{one_line(error)}; check that path"
    return f"unexpected {type(error).__name__}: {one_line(error)}; please report it with {log}"
