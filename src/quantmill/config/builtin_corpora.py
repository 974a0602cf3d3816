"""These are the built-in corpora, whose sizes follow the hardware and the model."""

import math
from typing import Any, Literal

from quantmill.config.accuracy import BUILTIN_LONG
from quantmill.config.corpora import (
    BUILTIN_CALIBRATION,
    BUILTIN_HELDOUT,
    DEFAULT_EVALUATION,
    DEFAULT_LENGTH,
    Corpus,
    CorpusSource,
)

Budget = Literal["cpu", "gpu"]

# A corpus of whole conversations that gives no `samples` takes them until it has about this many tokens.
CONVERSATION_TOKENS: dict[Budget, int] = {"cpu": 2**15, "gpu": 2**20}

_MIX = {"generated": 0.75, "code": 0.125, "docs": 0.125}
_WIDTH_STEP, _GPU_LENGTH = 2048, 2048
# Each domain of the default evaluation has this many documents of at most this many tokens.
_EVALUATION: dict[str, dict[Budget, tuple[int, int]]] = {
    "chat": {"cpu": (8, 768), "gpu": (48, 4096)},
    "reasoning": {"cpu": (8, 768), "gpu": (32, 8192)},
    "coding": {"cpu": (8, 768), "gpu": (48, 4096)},
    "tools": {"cpu": (6, 768), "gpu": (48, 4096)},
    "languages": {"cpu": (8, 768), "gpu": (48, 4096)},
    "prose": {"cpu": (12, 128), "gpu": (64, 1024)},
    "long": {"cpu": (4, 1536), "gpu": (12, 8192)},
}


def evaluation(budget: Budget) -> dict[str, Corpus]:
    """Return the corpora of the default evaluation."""
    corpora = {}
    for name, (domain, sizes) in zip(DEFAULT_EVALUATION, _EVALUATION.items(), strict=True):
        source = {"builtin": "prose"} if domain == "prose" else {"builtin": "generated", "domain": domain}
        samples, length = sizes[budget]
        keys = {"sources": [source | {"split": "test"}], "samples": samples, "length": length, "score": "replies"}
        corpora[name] = Corpus.model_validate(keys)
    return corpora


def all_corpora() -> dict[str, Corpus]:
    """Return every built-in corpus, at its size on a CPU."""
    weights = {"generated": 2, "code": 1, "docs": 1}
    held_out = [{"builtin": kind, "split": "test", "weight": weight} for kind, weight in weights.items()]
    written: dict[str, dict[str, Any]] = {
        BUILTIN_CALIBRATION: {"sources": [{"builtin": "mix"}]},
        BUILTIN_HELDOUT: {"sources": held_out, "samples": 32},
        BUILTIN_LONG: {"sources": [{"builtin": "code", "split": "test"}]},
    }
    return {name: Corpus.model_validate(keys) for name, keys in written.items()} | evaluation("cpu")


def has_mix(corpus: Corpus) -> bool:
    return any(source.builtin == "mix" for source in corpus.sources)


def with_parts(corpus: Corpus) -> Corpus:
    """Replace `mix` with its parts. The first takes its place and the others come last, so no other source moves."""
    sources, last = [], []
    for source in corpus.sources:
        parts = [source.model_copy(update={"builtin": kind, "weight": source.weight * _MIX[kind]}) for kind in _MIX]
        sources.append(parts[0] if source.builtin == "mix" else source)
        last += parts[1:] if source.builtin == "mix" else []
    return corpus.model_copy(update={"sources": sources + last})


def sized_for_calibration(corpus: Corpus, budget: Budget, hidden_size: int | None, context: int | None) -> Corpus:
    """Give a corpus the default amount of calibration text. A wider model has larger Hessians, and needs more."""
    steps = math.ceil((hidden_size or 1) / _WIDTH_STEP)
    if budget == "cpu":
        return corpus.model_copy(update={"samples": 128 * min(steps, 4)})
    length = min(_GPU_LENGTH, context or _GPU_LENGTH)
    return corpus.model_copy(update={"samples": 2**19 * min(steps, 2) // length, "length": length})


def for_training(calibration: Corpus, tokens: int, context: int | None) -> Corpus:
    """Return a corpus of this many tokens with the same sources, another seed, and the mix to fall back on."""
    sources = calibration.sources
    if not any(source.builtin == "generated" for source in sources):
        spare = CorpusSource.model_validate({"builtin": "generated"})
        sources = [*sources, spare.model_copy(update={"weight": min(source.weight for source in sources) / 2**30})]
    length = calibration.length or min(DEFAULT_LENGTH, context or DEFAULT_LENGTH)
    samples = max(2, math.ceil(tokens / length))
    return calibration.model_copy(update={"sources": sources, "samples": samples, "seed": calibration.seed + 1})
