"""This module writes out a model's prompt format for its cards."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from quantmill.formats import gguf_header
from quantmill.model import tokenizer
from quantmill.records import file_history
from quantmill.records.jobs import Manifest
from quantmill.records.results import WeightsResult
from quantmill.release import variant_files
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary

_TURNS = [{"role": "system", "content": "{system prompt}"}, {"role": "user", "content": "{prompt}"}]


def example(manifest: Manifest, model: str) -> str | None:
    """Return a prompt as the published chat template writes it, with a system turn if that takes one."""
    with _opened(manifest, model) as opened:
        if opened and opened.with_template(manifest.edits[model].template).has_template:
            for turns in (_TURNS, _TURNS[1:]):
                with suppress(tokenizer.RejectedConversationError):
                    return opened.render(turns, prompt=True)
    return None


@contextmanager
def _opened(manifest: Manifest, model: str) -> Iterator[tokenizer.Tokenizer | None]:
    """Open the model's tokenizer. That of a GGUF source or a merged adapter is taken from a GGUF's header."""
    edits = manifest.edits[model]
    if not (edits.source.is_gguf or edits.adapter):
        weights = next(spec for spec in manifest.jobs if spec.step == "weights" and spec.key["model"] == model)
        trusted = weights.settings["trust_remote_code"]
        yield tokenizer.load(WeightsResult(pin=edits.source, trust_remote_code=trusted), model)
        return
    reference, *variants = (row.file for row in manifest.rows if row.model == model)
    places = [reference.artifact, *(file_history.folder(file) / file_history.FIRST_HEADER for file in variants)]
    if not (found := next(filter(Path.is_file, places), None)):
        yield None
        return
    with tempfile.TemporaryDirectory() as scratch:
        header = replace(gguf_header.read(found), tensors=[])
        (path := Path(scratch) / "vocabulary.gguf").write_bytes(header.to_bytes())
        with open_vocabulary(variant_files.engine_of(manifest, model), path) as vocabulary:
            yield tokenizer.Tokenizer(vocabulary)
