"""A dataset's rows are streamed through the `datasets` library."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from quantmill.config.corpora import CorpusSource, parse_split
from quantmill.corpus import conversations, documents, local
from quantmill.corpus.documents import Document
from quantmill.corpus.rows import Rows
from quantmill.errors import QuantmillError, one_line


def read(
    source: CorpusSource, commit: str | None, passage_chars: int, enough_chars: int, left_out: Counter[str]
) -> Iterator[Document]:
    """Read all of a slice. Of a whole split, which may hold terabytes, read only the first `enough_chars`."""
    found = local.in_passages(local.from_rows(rows(source, commit), source), passage_chars, left_out)
    is_sliced = parse_split(source.split_name)[2] is not None
    return conversations.merged(found if is_sliced else _first(found, enough_chars), None, left_out)


def _first(found: Iterator[Document], enough_chars: int) -> Iterator[Document]:
    for document in found:
        yield document
        enough_chars -= documents.size_chars(document)
        if enough_chars < 0:
            return


def rows(source: CorpusSource, commit: str | None) -> Rows:
    import datasets

    use_endpoint_alone()
    name = str(source.dataset).partition("@")[0] if commit else str(Path(str(source.dataset)).expanduser())
    split, start, stop = parse_split(source.split_name)
    try:
        stream = datasets.load_dataset(name, source.subset, split=split, revision=commit, streaming=True)
        for number, row in enumerate(itertools.islice(stream, start, stop), start):
            yield f"{source.dataset}, row {number}", row
    except Exception as error:  # Each file format and transport has exceptions of its own.
        fix = "check `subset` and `split`, the network, and HF_TOKEN if the dataset is gated"
        raise QuantmillError(f"cannot stream {source.dataset} {explanation(error, fix, 'path')}") from error


def use_endpoint_alone() -> None:
    """Turn off the dataset viewer, which knows only the latest commit, and the counter, which is on another host."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def explanation(error: Exception, usual_fix: str, file_key: str) -> str:
    """Return the cause and the fix for a dataset that did not load. `file_key` is the key that names a local file."""
    if "Dataset scripts are no longer supported" not in str(error):
        return f"({one_line(error)}); {usual_fix}"
    return (
        "(it is made by a script, which the datasets library no longer runs); "
        f"use a copy of it that holds only data files, or save its rows in a file and name that with `{file_key}`"
    )
