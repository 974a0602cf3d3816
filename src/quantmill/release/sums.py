"""SHA256SUMS, as `sha256sum --check` reads it."""

from collections.abc import Mapping
from pathlib import Path

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.records.release import SUMS


def _digest(path: Path) -> str:
    """That of a linked file is remembered, as it may be hundreds of gigabytes."""
    return files.digests([path])[0] if path.is_symlink() else files.sha256(path)


def write(folder: Path, known: Mapping[str, str]) -> None:
    named = {str(path.relative_to(folder)): path for path in files.walk(folder)}
    files.write_text(folder / SUMS, "".join(f"{known.get(n) or _digest(path)}  {n}\n" for n, path in named.items()))


def read(path: Path) -> dict[str, str]:
    with files.open_text(path) as file:
        return {line[66:].rstrip("\n"): line[:64] for line in file if line.strip()}


def verified(folder: Path, fix: str) -> dict[str, str]:
    """The hash of each of the folder's files, the list itself last."""
    listed = read(folder / SUMS)
    for name, digest in listed.items():
        path = folder / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not path.is_file() or _digest(path) != digest:
            raise QuantmillError(f"{path} is missing, or is not the file that {SUMS} lists; {fix}")
    return listed | {SUMS: files.sha256(folder / SUMS)}
