"""A trial does a job's work and throws its file away, to see what result the job gives today.

It runs in a process of its own, so that planning imports none of the job's libraries.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from quantmill.errors import QuantmillError
from quantmill.jobs.harness import Job
from quantmill.records.jobs import Spec


class _Trial(Job):
    @contextmanager
    def output(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder) / self.spec.link.artifact.name


def result_of(spec: Spec) -> dict[str, Any]:
    printed = _printed(spec.to_json())
    if printed is None:
        raise QuantmillError(f"the job `{spec.link.title}` fails; use `quantmill run` to see why")
    return dict(json.loads(printed.splitlines()[-1]))


@cache
def _printed(spec_json: str) -> str | None:
    done = subprocess.run([sys.executable, "-P", "-m", __name__, spec_json], capture_output=True, text=True)
    return None if done.returncode else done.stdout


if __name__ == "__main__":
    asked = Spec.model_validate_json(sys.argv[1])
    print("\n" + json.dumps(asked.kind.run(_Trial(asked, threads=1)).model_dump(mode="json")))
