"""The built-in text is Python's standard library, which is installed anyway, and the passages in data/prose.txt."""

import ast
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

from quantmill.corpus import documents
from quantmill.corpus.documents import Document

DATA = Path(__file__).with_name("data")

# These hold tests, tables of data, or what differs between installations of one version.
_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
_SKIPPED |= {"turtledemo", "tkinter", "turtle.py", "ensurepip", "venv", "distutils", "sitecustomize.py"}
_SECTION_CHARS = 4000


def read(kind: str, split: str, passage_chars: int) -> Iterator[Document]:
    """A module's code and docstrings are in the same split, so that `test` shares nothing with `train`."""
    if kind == "prose":
        yield from ({"text": text} for text in passages())
        return
    for name, text in _modules() if kind == "code" else _manuals():
        if (zlib.crc32(name.encode()) % 4 == 0) == (split == "test"):
            yield from documents.split({"text": text}, passage_chars)


def passages() -> list[str]:
    """Return texts in many genres and languages, which only evaluation uses. The file opens with a note on them."""
    return (DATA / "prose.txt").read_text(encoding="utf-8").strip().split("\n%%\n")[1:]


def _modules() -> Iterator[tuple[str, str]]:
    root = Path(sysconfig.get_path("stdlib"))
    for entry in sorted(root.iterdir()):
        if entry.name not in _SKIPPED and not entry.name.startswith(("_sysconfig", "config-")):
            for path in sorted(entry.rglob("*.py")) if entry.is_dir() else [entry]:
                if path.suffix == ".py" and not _SKIPPED.intersection(path.relative_to(root).parts):
                    yield entry.name, path.read_text(encoding="utf-8", errors="replace")


def _manuals() -> Iterator[tuple[str, str]]:
    from pydoc_data.topics import topics

    # Long topics of the language reference repeat the short ones.
    ordered = sorted(topics.values(), key=len, reverse=True)
    reference = "\n\n".join(dict.fromkeys(paragraph for topic in ordered for paragraph in topic.split("\n\n")))
    for number, section in enumerate(documents.split({"text": reference}, _SECTION_CHARS)):
        yield f"reference {number}", section["text"]
    for name, code in _modules():
        holders = (ast.Module, ast.ClassDef, ast.FunctionDef)
        docstrings = [ast.get_docstring(node) for node in ast.walk(ast.parse(code)) if isinstance(node, holders)]
        yield name, "\n\n".join(text for text in docstrings if text and len(text) > 300)
