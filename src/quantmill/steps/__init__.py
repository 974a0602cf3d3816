"""This package starts jobs, and holds the job kinds that belong to no method and no measurement.

`python -m quantmill.steps.NAME SPEC` runs a job of any registered kind, wherever that kind is defined.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

from quantmill import registry


class _KindFinder:
    """Python asks this finder last, for a name in this package that no file has."""

    @staticmethod
    def find_spec(name: str, *_ignored: object) -> ModuleSpec | None:
        package, _, kind = name.rpartition(".")
        if package != __name__ or kind not in registry.job_kinds():
            return None
        return spec_from_file_location(name, Path(__file__).with_name("__main__.py"))


sys.meta_path.append(_KindFinder)
