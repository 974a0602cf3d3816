"""This is the form of a published release.json. Fields may be added with a default, but never renamed or removed."""

from pathlib import Path
from typing import Any

from quantmill.errors import QuantmillError
from quantmill.records import stored_json
from quantmill.schema import Strict

FORMAT_VERSION = 1

# These files and folders are in the catalog's own folder.
INDEX, RECORDS, CONFIG, CORPORA, SPEEDS = "release.json", "records.jsonl", "config.yaml", "corpora", "speeds"
DEFINITIONS = "definitions"  # This folder has the templates, tasks' YAML, matrices and lists that the config names.
CARD_TEMPLATE = f"{DEFINITIONS}/card.md.jinja"
SUMS, CARD = "SHA256SUMS", "README.md"  # Every folder has these files.


class Repo(Strict):
    name: str
    model: str
    method: str
    files: dict[str, list[str]]  # These are the file names of each variant.
    imatrices: list[str]
    projectors: list[str] = []
    licences: list[str]  # These files are copied from the source.
    front_matter: dict[str, Any]  # These keys are taken over from the source's card.
    type_lists: dict[str, str] = {}  # This names the list of each tuned variant's types.
    prompt_format: str | None = None  # This is a short conversation as the model's chat template writes it.
    unfolded: list[str] = []  # Only older releases fill this in. Each row says whether it is folded.


class Sent(Strict):
    """This is the result of a job that uploads or fetches files."""

    files: list[str]
    warnings: list[str] = []


class Release(Strict):
    format_version: int = FORMAT_VERSION
    owner: str
    catalog: str
    private: bool | None  # This is `publish.private`. With None, each repository follows its source.
    repos: list[Repo]
    inputs: list[str]  # A rebuild needs these local files and folders, named as in the published config.
    corpora: list[str]  # The release carries the text of these.
    libraries: dict[str, str]
    warnings: list[str]
    task_inputs: list[str] = []  # Only the tasks need these of the `inputs`.
    purposes: dict[str, str] = {}  # This says what each of the `inputs` is.
    complete: bool = True  # If a variant failed, the release has the others.

    @staticmethod
    def load(folder: Path) -> "Release":
        if not (path := folder / INDEX).is_file():
            raise QuantmillError(f"{folder} has no {INDEX}; name the catalog's own folder or repository of a release")
        return stored_json.load(Release, path, "fetch it again")
