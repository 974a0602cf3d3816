"""A published catalog carries each model's built corpora, as CORPUS.jsonl with its record in CORPUS.json."""

import json
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.config.corpora import Corpus
from quantmill.errors import QuantmillError
from quantmill.records.jobs import Link, Spec
from quantmill.records.results import CorpusResult


def _paths(folder: str | Path, model: str, corpus: str) -> tuple[Path, Path]:
    own = Path(folder).expanduser() / model
    return own / f"{corpus}.jsonl", own / f"{corpus}.json"


def put(folder: Path, job: Link, without_paths: Callable[[Any], Any]) -> None:
    windows, record = _paths(folder, job.key["model"], job.key["corpus"])
    files.write_text(record, json.dumps(without_paths(job.load(CorpusResult).model_dump())) + "\n")
    shutil.copyfile(job.artifact, windows)


def hashes(folder: str, models: Collection[str], corpora: Collection[str]) -> dict[tuple[str, str], str]:
    """Return the hash of each corpus that the folder holds, by model and corpus."""
    if not Path(folder).expanduser().is_dir():
        raise QuantmillError(f"{folder} is not a folder; name a published catalog's `corpora`, or remove the key")
    found = {(model, name): _paths(folder, model, name)[0] for model in models for name in corpora}
    found = {key: path for key, path in found.items() if path.exists()}
    return dict(zip(found, files.digests(list(found.values())), strict=True))


def take(spec: Spec, template_tokens: list[list[int]] | None, output: Path) -> CorpusResult:
    """Copy a carried corpus. Without `template_tokens`, the model's template is known to have changed since."""
    folder, digest = spec.settings["carried"]
    windows, record = _paths(folder, spec.key["model"], spec.key["corpus"])
    with files.open_text(record) as file:
        result = CorpusResult.model_validate_json(file.read())
    if result.sha256 != digest:
        raise QuantmillError(f"{windows} is not the text that was published; fetch it again")
    corpus = Corpus.model_validate(spec.settings["corpus"])
    asked, found = [corpus.seed, len(corpus.sources)], [result.seed, len(result.sources)]
    if corpus.score == "all":  # Whole conversations have no fixed number or length of windows.
        # Without `samples`, a corpus may have taken what little there was.
        samples = corpus.samples if "samples" in spec.settings["corpus"] else min(corpus.samples, result.samples)
        asked += [samples, spec.settings["length"]]
        found += [result.samples, result.length]
    if asked != found or template_tokens not in (None, result.template_tokens):
        raise QuantmillError(
            f"{windows} was built with other settings or another tokenizer; delete it to build it anew"
        )
    shutil.copyfile(windows, output)
    return result
