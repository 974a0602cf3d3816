"""These models say what is put in the headers of a model's files after they are made, and what that changes."""

from quantmill.config.metadata import AUTHOR_KEY, TEMPLATE_KEY, Value
from quantmill.config.methods import GGUF
from quantmill.records.lock import Kept, ModelPin
from quantmill.records.steps import HeaderUse
from quantmill.schema import Strict, fingerprint

_DESCRIPTIVE = ("general.", "quantize.", "quantmill.")


class Edits(Strict):
    """These are the edits to one model's headers. They are too long for a job's spec, which has only their hash."""

    metadata: dict[str, Value] = {}
    template: str | None = None  # This is the text of the model's `chat_template`.
    kept: Kept | None = None
    source: ModelPin  # The tokenizer's settings and the source's template are taken from this revision.
    adapter: ModelPin | None = None

    @property
    def is_revised(self) -> bool:
        return bool(self.kept and self.kept.revised)

    def values(self, method: str, file_format: str) -> dict[str, Value]:
        """Return the keys to set in a file. One that says who quantized it also says from what, and how."""
        found: dict[str, Value] = {TEMPLATE_KEY: self.template} if self.template else {}
        if file_format != GGUF:
            return found
        if self.metadata.get(AUTHOR_KEY):
            found["quantmill.method"] = method
            if (origin := self.adapter or self.source).commit:
                found["general.source.repo_url"] = (address := f"https://huggingface.co/{origin.source}")
                found["general.source.url"] = f"{address}/tree/{origin.commit}"
        return found | self.metadata

    def seen_by(self, use: HeaderUse, file_format: str) -> str | None:
        """Return a hash of the edits that a measurement can notice, or None if it notices none."""
        seen: dict[str, object] = {
            key: value for key, value in self.values("", file_format).items() if _use_of(key) <= use
        }
        if self.kept and (revised := self.kept.revised):
            before, after = self.kept.facets, revised.facets
            if use >= HeaderUse.TOKENIZER and before.tokens != after.tokens:
                seen["tokens"] = after.tokens
            if use >= HeaderUse.TEMPLATE and before.templates != after.templates:
                seen["templates"] = after.templates
        return fingerprint(seen) if seen else None


def _use_of(key: str) -> float:
    if key.startswith("tokenizer."):
        return HeaderUse.TEMPLATE if key.startswith(TEMPLATE_KEY) else HeaderUse.TOKENIZER
    return float("inf") if key.startswith(_DESCRIPTIVE) else HeaderUse.ARCHITECTURE


class RevisionResult(Strict):
    repairs: list[str]


class HeaderResult(Strict):
    """This describes a file after its header was edited."""

    bytes: int
    sha256: str
    hashes: dict[str, str]  # These are keyed by path, and there are several for a folder.
