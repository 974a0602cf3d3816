"""A corpus is filled with each source's share of distinct windows."""

from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

from quantmill.config.corpora import Corpus
from quantmill.corpus import local, sampler
from quantmill.corpus.windows import Cut, Packer, Window
from quantmill.errors import QuantmillError
from quantmill.model.tokenizer import Tokenizer

Generator = Callable[[int, int], Iterable[list[int]]]  # It gives windows for a source's index and a count.


class BuiltCorpus(NamedTuple):
    windows: list[Window]
    warnings: list[str]
    groups: list[int] | None  # The windows of one document have the same number. It is None if no two are of one.


def build(
    name: str, corpus: Corpus, length: int, documents: Path, tokenizer: Tokenizer, generate: Generator
) -> BuiltCorpus:
    origins: dict[tuple[int, ...], tuple[int, Hashable]] = {}  # Each window has a source and a document.
    warnings = []
    for index, (source, quota) in enumerate(zip(corpus.sources, corpus.quotas(), strict=True)):
        where = f"corpora.{name}.sources[{index}]"
        if not quota:
            warnings.append(f"{where} gets none of the {corpus.samples} windows; raise its weight or `samples`")
            continue
        packer, wanted = Packer(tokenizer, length), len(origins) + quota
        generated = source.builtin == "generated"
        try:
            if generated:
                cuts: Iterable[Cut] = ((tokens, number) for number, tokens in enumerate(generate(index, quota)))
            else:
                cuts = packer.windows(sampler.load(documents, index))
            for tokens, origin in cuts:
                origins.setdefault(tuple(tokens), (index, origin))
                if len(origins) == wanted:
                    break
        except QuantmillError as error:
            raise QuantmillError(f"{where} ({source.label}): {error}") from error

        if packer.dropped:
            warnings.append(
                f"{where}: of its conversations, the chat template leaves out {local.listing(packer.dropped)}"
            )
        rejected = ""
        if packer.rejections:
            rejected = f"the chat template rejected {len(packer.rejections)} conversations ({packer.rejections[0]})"
            warnings.append(f"{where}: {rejected}, which were left out")
        if (filled := quota - (wanted - len(origins))) < quota:
            if generated:
                raise QuantmillError(f"{where}: only {filled} of {quota} generated windows differ; raise `length`")
            raise QuantmillError(
                f"{where} ({source.label}): {quota} windows of {length} tokens need {quota * packer.room} tokens, but "
                f"without its duplicates the text has {packer.tokens_found}, which fill {filled} distinct windows"
                f"{rejected and ', and ' + rejected}; add text, or lower `samples`, `length` or this source's `weight`"
            )
    skip = int(tokenizer.bos is not None)
    numbers = {origin: number for number, origin in enumerate(dict.fromkeys(origins.values()))}
    built = [
        Window(source=origin[0], text=tokenizer.decode(tokens[skip:]), tokens=list(tokens), document=numbers[origin])
        for tokens, origin in origins.items()
    ]
    return BuiltCorpus(
        built, warnings, [numbers[origin] for origin in origins.values()] if len(numbers) < len(built) else None
    )
