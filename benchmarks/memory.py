"""The memory that each job would ask SLURM for, over its measured peak. Run it in a folder with a config.

python -m benchmarks.memory [FLAGS OF quantmill run]
"""

import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import psutil

from quantmill.records.jobs import Manifest, Spec
from quantmill.resources.requests import Workstation
from quantmill.resources.workloads import Workloads
from quantmill.workflow import lifecycle

_SAMPLE_SECONDS = 0.2


def peaks_of_run() -> dict[str, int]:
    """Run the workflow, and return the peak resident bytes of each job and all that it starts, by its record."""
    run, peaks = psutil.Popen(lifecycle.command([], sys.argv[1:])), defaultdict[str, int](int)
    while run.poll() is None:
        with suppress(psutil.Error):  # a process has ended meanwhile
            for process in run.children(recursive=True):
                if len(words := process.cmdline()) > 3 and words[3] == "quantmill.jobs":
                    record = Spec.model_validate_json(words[-1]).link.record
                    held = sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
                    peaks[record] = max(peaks[record], held)
        time.sleep(_SAMPLE_SECONDS)
    return peaks


def report(manifest: Manifest, peaks: Mapping[str, int]) -> None:
    machine, found = Workstation(Workloads(manifest), psutil.cpu_count() or 1, 0), defaultdict(list)
    for spec in manifest.jobs:
        if not spec.kind.local and spec.link.record in peaks:
            found[spec.step].append(
                (int(machine.request(spec).resources["mem_mb"] or 0), peaks[spec.link.record] / 1e6)
            )
    for step, pairs in found.items():
        print(f"{step}: " + ", ".join(f"{asked}/{peak:.0f} MB = {asked / peak:.2f}" for asked, peak in pairs))


if __name__ == "__main__":
    measured = peaks_of_run()
    report(Manifest.load(), measured)
