"""What every step shares: its command line, its log, and the record of its success or failure."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from quantmill import files, paths
from quantmill.errors import QuantmillError, one_line
from quantmill.records.jobs import Manifest, Result, Spec
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.core import Engine
from quantmill.schema import Strict
from quantmill.system import devices, locks


@dataclass
class Job:
    spec: Spec
    threads: int
    gpus: int = 0  # to take for itself; 0 leaves it all that it sees

    @cached_property
    def engine(self) -> Engine:
        if locks.on_node():
            return Engine(provision.for_node(Manifest.load().engine), self.threads)
        return Engine(self.result("engine", EngineResult).request, self.threads)

    def result(self, parent: str, kind: type[Result]) -> Result:
        return self.spec.parents[parent].load(kind)

    def file(self, parent: str) -> Path:
        return self.spec.parents[parent].artifact

    def output(self) -> AbstractContextManager[Path]:
        """Where to write the job's file, which gets its real name only if the block succeeds."""
        files.sweep(self.spec.link.artifact)
        files.remove(self.spec.link.artifact)  # the job of a killed run may have finished it meanwhile
        return files.staged(self.spec.link.artifact)


def main(step: Callable[[Job], Strict]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("spec", type=Spec.model_validate_json)
    job = Job(**vars(parser.parse_args()))
    link = job.spec.link
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(job.threads)
    if not sys.stderr.isatty():
        _slow_down_progress()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        locks.end_with_run()
        shared = devices.gpu_ids() if job.gpus and not locks.on_node() else []
        with locks.claim_job(link.record), locks.claim_gpus(shared, job.gpus):
            _log_to(Path(link.log))
            for path in (link.record, link.failure):
                files.sweep(Path(path))
            link.fail("the job was stopped before it finished, by a signal or for lack of memory; run again")
            result = step(job)
            link.save(result)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        with suppress(OSError):  # the disk may be full
            traceback.print_exc(file=sys.stdout)
        message = _explain(error, link.log).removeprefix(f"{link.step}: ")  # whoever shows it names the step
        name = " ".join([link.step, *(link.key[field] for field in paths.STEP_KEYS[link.step])])
        print(f"error: {name}: {message}", file=sys.stderr)
        with suppress(OSError):
            link.fail(message)
        sys.exit(1)
    for warning in getattr(result, "warnings", ()):
        print(f"warning: {warning}", file=sys.stderr)


def _slow_down_progress() -> None:
    """A file, such as SLURM's log, gets a long step's progress once a minute. lm-eval's bars are covered too."""
    usual = tqdm.__init__

    def rarely(self: Any, *args: Any, **options: Any) -> None:
        options |= {"disable": bool(options.get("disable")), "delay": 60, "mininterval": 60, "maxinterval": 600}
        usual(self, *args, **options)

    tqdm.__init__ = rarely  # type: ignore[method-assign]


def _log_to(path: Path) -> None:
    """From here on only `sys.stderr`, which is for progress and errors, reaches the terminal."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    with path.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout = os.fdopen(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)


def _explain(error: Exception, log: str) -> str:
    if isinstance(error, QuantmillError):
        return str(error)
    if isinstance(error, OSError):
        return f"{one_line(error)}; check that path, and the free space under {paths.RESULTS}/"
    return f"unexpected {type(error).__name__}: {one_line(error)}; please report it with {log}"
