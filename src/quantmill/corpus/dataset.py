"""Streaming rows from the `datasets` library."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from quantmill.config.models import Source, parse_split
from quantmill.corpus import documents, local
from quantmill.corpus.documents import Document
from quantmill.errors import QuantmillError, one_line


def read(source: Source, commit: str | None, passage_chars: int, enough_chars: int) -> Iterator[Document]:
    """All the rows of a slice. Of a whole split, which may hold terabytes, only the first `enough_chars`."""
    sliced = parse_split(source.split)[2] is not None
    for document in local.from_rows(_rows(source, commit), source, passage_chars):
        yield document
        enough_chars -= documents.size_chars(document)
        if enough_chars < 0 and not sliced:
            return


def _rows(source: Source, commit: str | None) -> local.Rows:
    import datasets

    # Talk to HF_ENDPOINT alone: the dataset viewer knows only the latest commit, and the counter is on another host.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    name = str(source.dataset).partition("@")[0] if commit else str(Path(str(source.dataset)).expanduser())
    split, start, stop = parse_split(source.split)
    try:
        stream = datasets.load_dataset(name, source.subset, split=split, revision=commit, streaming=True)
        for number, row in enumerate(itertools.islice(stream, start, stop), start):
            yield f"{source.dataset}, row {number}", row
    except Exception as error:  # each file format and transport has exceptions of its own
        raise QuantmillError(
            f"cannot stream {source.dataset} ({one_line(error)}); check `subset` and `split`, the network, "
            "and HF_TOKEN if the dataset is gated"
        ) from error
