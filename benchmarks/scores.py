"""This scores a GGUF that a run did not make, against the reference scores that the run has."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from quantmill.corpus import windows
from quantmill.evaluate import scorer
from quantmill.records.jobs import Spec
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.runtime import open_scorers


def by_corpus(engine: Engine, path: Path, jobs: Iterable[Spec]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name of each evaluation set, with the file's figures on it."""
    for scores in (spec for spec in jobs if spec.step == "reference_scores"):
        scored = windows.load(scores.parents["corpus"].artifact)
        with open_scorers(engine, path, max(len(window.tokens) for window in scored)) as runtimes:
            found = scorer.score_variant(runtimes, scored, scores.link.artifact, engine.threads)
        yield scores.key["corpus"], found
