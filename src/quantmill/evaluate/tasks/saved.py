"""Having lm-eval read a user's task YAMLs, and those that they include, as configs are read."""

from pathlib import Path
from typing import BinaryIO

from lm_eval.tasks import _yaml_loader

from quantmill.config import syntax
from quantmill.evaluate.tasks.index import builtin_folder

_BUILTIN = builtin_folder().resolve()


class _Loader(_yaml_loader._Base):  # type: ignore[misc]
    def __init__(self, file: BinaryIO) -> None:
        path = Path(file.name)
        super().__init__(file if path.is_relative_to(_BUILTIN) else syntax.checked_text(path))


def accept() -> None:
    """This changes lm-eval for good, so it is for a process of quantmill's own."""
    _yaml_loader._Base = _Loader
