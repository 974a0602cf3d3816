"""This module sums up the scores of a corpus's positions, in memory that does not grow with their number."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantmill.maths.divergence import Floats
from quantmill.records.results import DocumentSums

MOST_SUMS = 256  # More documents than this are pooled, which keeps a record small and an interval as valid.

# Quantiles come from a histogram of log KLD, and so are exact to 0.02%. Its first bin stands for 0.
_LEAST_KLD, _MOST_KLD, _BIN_WIDTH = 1e-12, 1e4, 4e-4
_BINS = 2 + int(math.log(_MOST_KLD / _LEAST_KLD) / _BIN_WIDTH)
_LARGEST_EXPONENT = 700


class Scores(NamedTuple):
    """Each array has one item for each scored position of a window."""

    kld: Floats
    agreed: NDArray[np.bool_]  # The likeliest token is the reference's.
    nll: Floats  # This is the negative log-likelihood of the next token.


class Tally:
    def __init__(self) -> None:
        self._tokens, self._klds = Counter[int](), defaultdict[int, float](float)  # The keys are documents.
        self._agreed, self._nll = 0, 0.0
        self._histogram = np.zeros(_BINS, np.int64)

    def add(self, document: int, scores: Scores) -> None:
        if not len(scores.kld):
            return
        self._tokens[document] += len(scores.kld)
        self._klds[document] += float(scores.kld.sum())
        self._agreed += int(scores.agreed.sum())
        self._nll += float(scores.nll.sum())
        steps = np.log(np.clip(scores.kld, _LEAST_KLD, _MOST_KLD) / _LEAST_KLD) / _BIN_WIDTH
        np.add.at(self._histogram, np.ceil(steps).astype(np.intp), 1)

    def figures(self) -> dict[str, Any]:
        """Return the measured fields of a `Divergence`."""
        documents = sorted(self._tokens)
        tokens = np.array([self._tokens[document] for document in documents])
        klds = np.array([self._klds[document] for document in documents])
        count, pools = int(tokens.sum()), np.arange(len(documents)) % MOST_SUMS
        sums = DocumentSums(
            tokens=np.bincount(pools, tokens).astype(int).tolist(), kld=np.bincount(pools, klds).tolist()
        )
        return {
            "kld": float(klds.sum() / count),
            "kld_stderr": _stderr(klds, tokens),
            "kld_median": self._quantile(0.5),
            "kld_p99": self._quantile(0.99),
            "kld_p999": self._quantile(0.999),
            "top1": self._agreed / count,
            "perplexity": math.exp(min(self._nll / count, _LARGEST_EXPONENT)),
            "tokens": count,
            "documents": len(documents),
            "by_document": sums if klds.any() else None,
        }

    def _quantile(self, share: float) -> float:
        """Interpolate between the two KLDs that are nearest in rank, as numpy does."""
        ranks = np.cumsum(self._histogram)
        rank = share * (ranks[-1] - 1)
        bins = ranks.searchsorted([math.floor(rank), math.ceil(rank)], side="right")
        low, high = np.where(bins > 0, _LEAST_KLD * np.exp((bins - 0.5) * _BIN_WIDTH), 0)
        return float(low + (rank % 1) * (high - low))


def _stderr(klds: Floats, tokens: NDArray[np.int64]) -> float | None:
    """Return the standard error of the mean KLD. A document's positions correlate, so it is one observation."""
    if len(klds) < 2:
        return None
    residuals = klds - tokens * (klds.sum() / tokens.sum())
    return float(np.sqrt((residuals**2).sum() * len(klds) / (len(klds) - 1)) / tokens.sum())
