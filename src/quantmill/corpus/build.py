"""This module fills a corpus with each source's share of distinct windows."""

from collections.abc import Callable, Iterable
from pathlib import Path

from quantmill.config.models import Corpus
from quantmill.corpus import sampling
from quantmill.corpus.windows import Packer, Window
from quantmill.errors import QuantmillError
from quantmill.model.tokenizer import Tokenizer

Generator = Callable[[int, int], Iterable[list[int]]]  # It gives windows for a source's index and a count.


def build(
    name: str, corpus: Corpus, length: int, documents: Path, tokenizer: Tokenizer, generate: Generator
) -> tuple[list[Window], list[str]]:
    """Return the corpus's windows, and any warnings."""
    source_of: dict[tuple[int, ...], int] = {}
    warnings = []
    for index, (source, quota) in enumerate(zip(corpus.sources, corpus.quotas(), strict=True)):
        where = f"corpora.{name}.sources[{index}] ({source.label})"
        if not quota:
            warnings.append(f"{where} gets none of the {corpus.samples} windows; raise its weight or `samples`")
            continue
        packer, wanted = Packer(tokenizer, length), len(source_of) + quota
        generated = source.builtin == "generated"
        try:
            for tokens in generate(index, quota) if generated else packer.windows(sampling.load(documents, index)):
                source_of.setdefault(tuple(tokens), index)
                if len(source_of) == wanted:
                    break
        except QuantmillError as error:
            raise QuantmillError(f"{where}: {error}") from error

        rejected = ""
        if packer.rejections:
            rejected = f"the chat template rejected {len(packer.rejections)} conversations ({packer.rejections[0]})"
            warnings.append(f"{where}: {rejected}, which were left out")
        if (filled := quota - (wanted - len(source_of))) < quota:
            if generated:
                raise QuantmillError(f"{where}: only {filled} of {quota} generated windows differ; raise `length`")
            raise QuantmillError(
                f"{where}: {quota} windows of {length} tokens need {quota * packer.room} tokens, but without its "
                f"duplicates the text has {packer.tokens_found}, which fill {filled} distinct windows"
                f"{rejected and ', and ' + rejected}; add text, or lower `samples`, `length` or this source's `weight`"
            )
    skip = int(tokenizer.bos is not None)
    return [
        Window(source=index, text=tokenizer.decode(tokens[skip:]), tokens=list(tokens))
        for tokens, index in source_of.items()
    ], warnings
