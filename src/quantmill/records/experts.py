"""These models hold how a model's experts are used, and how many a variant keeps."""

from quantmill.schema import Strict


class Usage(Strict):
    """Both lists have an entry for each expert of one block."""

    tokens: list[int]
    saliency: list[float]


class SaliencyResult(Strict):
    blocks: dict[str, Usage]
    warnings: list[str]


class PrunedExperts(Strict):
    kept: int  # Each layer has this many experts left.
    of: int
    calibration: str  # They were ranked on this corpus.


class Candidate(Strict):
    """This is one of the files among which `prune_if_better` or a `kld` target chose."""

    pruned_experts: PrunedExperts | None
    corpus: str  # The KLD was measured on this corpus.
    kld: float
    kld_stderr: float | None
    chosen: bool
    bytes: int | None = None  # Only a `kld` target has this field and the next.
    is_highest: bool = False  # Each tensor has the best type that it may have.
