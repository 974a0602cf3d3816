"""A corpus is filled with each source's share of distinct windows."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

from quantmill.config.corpora import Corpus, apportion
from quantmill.corpus import generate, local
from quantmill.corpus.documents import Document
from quantmill.corpus.replies import ReplyFinder
from quantmill.corpus.windows import UNSCORED_START, Packer, Span, Window
from quantmill.errors import QuantmillError
from quantmill.model.tokenizer import RejectedConversationError, Tokenizer

# Where a user's text cannot fill its share, that is an error, the corpus is smaller, or the model writes the rest.
Shortage = Literal["error", "shrink", "fill"]

_LEAST_CONVERSATIONS = 8  # With fewer, an interval says little.


class BuiltCorpus(NamedTuple):
    windows: list[Window]
    warnings: list[str]
    groups: list[int] | None  # The windows of one document have the same number. It is None if no two are of one.


class _Piece(NamedTuple):
    source: int
    origin: Hashable  # This tells its document from the source's others.
    scored: list[Span] | None = None
    domain: str | None = None


class Builder:
    """This cuts a corpus's documents at once, and offers `drafts` for the model to write before `finish` is called.

    `documents` gives those of a source's index. Whole conversations are taken until they have `most_tokens`.
    """

    def __init__(
        self,
        name: str,
        corpus: Corpus,
        length: int,
        documents: Callable[[int], Iterable[Document]],
        tokenizer: Tokenizer,
        shortage: Shortage = "error",
        most_tokens: int | None = None,
    ) -> None:
        self._name, self._corpus, self._length, self._tokenizer = name, corpus, length, tokenizer
        self._shortage, self._most_tokens = shortage, most_tokens
        self._pieces: dict[tuple[int, ...], _Piece] = {}
        self._warnings: list[str] = []
        self._writers = [index for index, source in enumerate(corpus.sources) if source.builtin == "generated"]
        quotas, unfilled = corpus.quotas(), 0
        for index, quota in enumerate(quotas):
            if not quota and shortage != "fill":
                self._warn(index, f" gets none of the {corpus.samples} windows; raise its weight or `samples`")
            if quota and index not in self._writers:
                unfilled += self._cut(index, quota, documents(index))
        extra = apportion(unfilled, [corpus.sources[index].weight for index in self._writers])
        self._drafts = {
            index: generate.drafts(corpus, index, quotas[index] + more, length, tokenizer)
            for index, more in zip(self._writers, extra, strict=True)
        }

    @property
    def drafts(self) -> list[generate.OpenWindow]:
        return [draft for own in self._drafts.values() for draft in own]

    def finish(self) -> BuiltCorpus:
        for index, drafts in self._drafts.items():
            before = len(self._pieces)
            for number, draft in enumerate(drafts):
                scored = draft.replies if self._corpus.score == "replies" else None
                self._pieces.setdefault(tuple(draft.tokens), _Piece(index, number, scored, draft.domain))
            if len(self._pieces) - before < len(drafts):
                found = f"only {len(self._pieces) - before} of {len(drafts)} generated windows differ"
                raise QuantmillError(f"{self._where(index)}: {found}; raise `length`")
        skip, numbers = int(self._tokenizer.bos is not None), dict[Hashable, int]()
        built = [
            Window(
                source=piece.source,
                text=self._tokenizer.decode(tokens[skip:]),
                tokens=list(tokens),
                document=numbers.setdefault((piece.source, piece.origin), len(numbers)),
                scored=piece.scored,
                domain=piece.domain,
            )
            for tokens, piece in sorted(self._pieces.items(), key=lambda item: item[1].source)
        ]
        groups = [window.document for window in built] if len(numbers) < len(built) else None
        return BuiltCorpus(built, self._warnings, groups)

    def _where(self, index: int) -> str:
        return f"corpora.{self._name}.sources[{index}]"

    def _warn(self, index: int, what: str) -> None:
        self._warnings.append(self._where(index) + what)

    def _cut(self, index: int, quota: int, documents: Iterable[Document]) -> int:
        """Add a source's windows, and return the number that the model has to write in their place."""
        source, packer = self._corpus.sources[index], Packer(self._tokenizer, self._length)
        cut = self._cut_whole if self._corpus.score == "replies" else self._cut_packed
        try:
            filled, lack = cut(index, quota, documents, packer)
        except QuantmillError as error:
            raise QuantmillError(f"{self._where(index)} ({source.label}): {error}") from error
        if packer.dropped:
            self._warn(index, f": of its conversations, the chat template leaves out {local.listing(packer.dropped)}")
        if packer.rejections:
            rejected = f"the chat template rejected {len(packer.rejections)} conversations ({packer.rejections[0]})"
            self._warn(index, f": {rejected}, which were left out")
            lack += f", and {rejected}"
        if filled >= quota:
            return 0
        if self._writers and (source.builtin or self._shortage == "fill"):
            if not source.builtin:
                self._warn(index, f" fills {filled} of its {quota} windows, so built-in text fills the rest")
            return quota - filled
        if filled and self._shortage == "shrink":
            self._warn(index, f" fills {filled} of its {quota} windows, so the corpus is smaller than usual")
            return 0
        raise QuantmillError(
            f"{self._where(index)} ({source.label}): {lack}; "
            "add text, or lower `samples`, `length` or this source's `weight`"
        )

    def _cut_packed(self, index: int, quota: int, documents: Iterable[Document], packer: Packer) -> tuple[int, str]:
        """Add windows of one length. Return their number, and what to say if that is too few."""
        before = len(self._pieces)
        for tokens, origin in packer.windows(documents):
            self._pieces.setdefault(tuple(tokens), _Piece(index, origin))
            if len(self._pieces) - before == quota:
                break
        filled = len(self._pieces) - before
        return filled, (
            f"{quota} windows of {self._length} tokens need {quota * packer.room} tokens, but without its "
            f"duplicates the text has {packer.tokens_found}, which fill {filled} distinct windows"
        )

    def _cut_whole(self, index: int, quota: int, documents: Iterable[Document], packer: Packer) -> tuple[int, str]:
        """Add each document as it is. Return their number, and what to say if that is too few."""
        finder, troubles = ReplyFinder(self._tokenizer, self._length), Counter[str]()
        filled, tokens = 0, 0
        most_tokens = self._most_tokens and self._most_tokens * quota / self._corpus.samples
        for number, document in enumerate(documents):
            before, origin = len(self._pieces), ("row", document["row"]) if "row" in document else number
            for own, scored in self._whole(document, finder, packer, troubles):
                self._pieces.setdefault(tuple(own), _Piece(index, origin, scored))
                tokens += len(own)
            filled += len(self._pieces) > before
            if filled == quota or (most_tokens and tokens >= most_tokens and filled >= _LEAST_CONVERSATIONS):
                filled = quota
                break
        notes = [f"{count} of its conversations {trouble}" for trouble, count in troubles.items()]
        for note in notes:
            self._warn(index, f": {note}")
        return filled, ", and ".join([f"{quota} documents are needed, but {filled} have anything to score", *notes])

    def _whole(
        self, document: Document, finder: ReplyFinder, packer: Packer, troubles: Counter[str]
    ) -> Iterator[tuple[list[int], list[Span] | None]]:
        if "text" in document:
            tokens = packer.start + self._tokenizer.text(document["text"].strip("\n"))[: packer.room]
            if len(tokens) > min(UNSCORED_START, self._length // 2):
                yield tokens, None
            return
        packer.require_template()
        try:
            found = finder.find(document)
        except RejectedConversationError as error:
            packer.rejections.append(str(error))
            return
        packer.dropped.update(found.dropped)
        if found.is_cut:
            troubles[f"are longer than `length`, so only the replies in their first {self._length} tokens count"] += 1
        elif not found.windows:
            troubles["have no reply of the assistant's"] += 1
        yield from found.windows
