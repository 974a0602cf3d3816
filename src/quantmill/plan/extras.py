"""This module finds the files that a publisher adds to a release: a template for the cards, and any others."""

from pathlib import Path

from quantmill import files
from quantmill.config.models import Publish
from quantmill.errors import QuantmillError
from quantmill.records.release import CARD, SUMS


def added(settings: Publish) -> dict[str, Path]:
    """Return the files of `publish.files` by their names in a repository. A folder keeps its name and its layout."""
    found: dict[str, Path] = {}
    for path in (Path(name).expanduser() for name in settings.files):
        if not path.exists():
            raise QuantmillError(f"files: {path} does not exist; relative paths start from {Path.cwd()}")
        top = Path(path.name if path.name not in ("", "..") else path.resolve().name)
        for file in files.walk(path) if path.is_dir() else [path]:
            name = str(top / file.relative_to(path))
            if name in (CARD, SUMS) or name in found or name.startswith("."):
                fix = "name a template with `card`" if name == CARD else "rename it"
                raise QuantmillError(f"files: {file} cannot be {name} in a repository; {fix}")
            found[name] = file
    return found


def card_template(settings: Publish) -> str | None:
    return files.read_text(Path(settings.card).expanduser()) if settings.card else None


def hashes(settings: Publish) -> list[str]:
    """Hash the publisher's files, so that the release follows an edit. A broken template is refused before any job."""
    found = list(added(settings).values())
    if settings.card:
        import jinja2  # It is slow to import, and most plans have no use for it.

        try:
            jinja2.Environment().parse(str(card_template(settings)))
        except jinja2.TemplateSyntaxError as error:
            where = f"card: {settings.card} is not Jinja in line {error.lineno}"
            raise QuantmillError(f"{where} ({error.message}); correct it") from error
        found.append(Path(settings.card).expanduser())
    return [f"{path.name} {digest}" for path, digest in zip(found, files.digests(found), strict=True)]
