"""`stock`: llama.cpp's own importance matrix and recipes."""

from collections.abc import Sequence
from pathlib import Path

from quantmill.corpus.windows import Window
from quantmill.engine import tools
from quantmill.engine.core import Engine


def importance_matrix(engine: Engine, model: Path, windows: Sequence[Window], bos: int | None, output: Path) -> None:
    """llama-imatrix reads text, not tokens, and cuts it into chunks by itself.

    Where the model has a BOS, the tool writes it over the first token of each chunk, so the text carries none and a
    newline stands in for it. The tool refuses fewer than two chunks and drops a short last one, so some text is
    repeated after the end, where `chunks` keeps it from being read.
    """
    texts = [window.text for window in windows]
    text = ("" if bos is None else "\n").join(texts + (texts * 3)[: 2 + len(texts) // 8])
    tools.imatrix(engine, model, text, output, chunks=len(windows), length=len(windows[0].tokens))
