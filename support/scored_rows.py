"""These catalog rows have KLDs by document, for tests of comparisons."""

import numpy as np

from quantmill.maths.tally import Scores, Tally
from quantmill.records.catalog import Entry
from quantmill.records.results import Divergence, EngineInfo

_ENGINE = EngineInfo(origin="path", version="1", commit=None, backend="CPU", cpu_features=[], missing_cpu_features=[])
_DIFFICULTY = np.random.default_rng(0).lognormal(0, 0.7, 40)  # Every file finds the same documents hard.


def divergence(by_document):
    """Return the figures of documents that have 10 tokens each, with these KLDs."""
    tally = Tally()
    for document, kld in enumerate(by_document):
        tally.add(document, Scores(np.full(10, kld), np.arange(10) >= 10 * kld, np.ones(10)))
    return Divergence(**tally.figures(), corpus_sha256="", engine=_ENGINE)


def row(name, method, size_bytes, klds, *, documents=40, **more):
    """Return a row with about these KLDs by corpus, from which each document strays by 10% in the row's own way."""
    random = np.random.default_rng(list(name.encode()))
    difficulty = _DIFFICULTY[:documents] / _DIFFICULTY[:documents].mean()
    scored = {corpus: divergence(kld * difficulty * random.normal(1, 0.1, documents)) for corpus, kld in klds.items()}
    fields = {"model": "m", "type": None, "calibration": None, "status": "ok", "error": None, "flags": [], "speed": []}
    return Entry(**fields | more, name=name, method=method, bytes=size_bytes, divergence=scored)
