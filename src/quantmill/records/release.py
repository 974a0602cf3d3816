"""release.json, which a published catalog holds. Fields may be added with a default, never renamed or removed."""

from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.schema import Strict

FORMAT_VERSION = 1

# In the catalog's folder.
INDEX, RECORDS, CONFIG, CORPORA, SPEEDS = "release.json", "records.jsonl", "config.yaml", "corpora", "speeds"
SUMS = "SHA256SUMS"  # in every folder


class Repo(Strict):
    name: str
    model: str
    method: str
    files: dict[str, list[str]]  # by variant
    imatrices: list[str]
    licences: list[str]  # the source's files
    front_matter: dict[str, Any]  # what is taken over from the source's card


class Release(Strict):
    format_version: int = FORMAT_VERSION
    owner: str
    catalog: str
    private: bool
    repos: list[Repo]
    inputs: list[str]  # the local files and folders that a rebuild needs, by their names in the published config
    corpora: list[str]  # whose text it carries
    libraries: dict[str, str]
    warnings: list[str]

    @staticmethod
    def load(folder: Path) -> "Release":
        if not (path := folder / INDEX).is_file():
            raise QuantmillError(f"{folder} has no {INDEX}; name the catalog's own folder or repository of a release")
        text = files.read_text(path)
        try:
            release = Release.model_validate_json(text)
        except ValueError as error:
            raise QuantmillError(f"{path} is damaged or from a newer quantmill; fetch it again, or upgrade") from error
        if release.format_version > FORMAT_VERSION:
            raise QuantmillError(f"{path} has format version {release.format_version}; upgrade quantmill to read it")
        return release
