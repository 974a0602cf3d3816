"""This module shows images to a GGUF through libmtmd, which resizes, tiles and encodes them as llama-server does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp.engine import BATCH_TOKENS, Engine
from quantmill.runtimes.llamacpp.layout import shared_library
from quantmill.runtimes.llamacpp.runtime import LlamaRuntime, open_runtime
from quantmill.runtimes.runtime import Logits, TokenRun

Pixels = NDArray[np.uint8]  # The shape is [height, width, 3].

MARKER = "<__media__>"
_CONTEXT = 4096


class Viewer:
    """This reads one prompt, which has a marker in it, with any image in the marker's place."""

    def __init__(self, engine: Engine, runtime: LlamaRuntime, prompt: str, *, add_special: bool) -> None:
        self.runtime, self._engine, self._prompt = runtime, engine, (prompt, add_special)

    def use(self, projector: Path) -> None:
        """Load a projector in place of any earlier one. It runs on the CPU, because the model may fill the GPUs."""
        library, headers = require_library(self._engine)
        self.runtime.library.call("load_projector", library, headers, str(projector), MARKER, self._engine.threads)

    def encode(self, pixels: Pixels) -> bytes:
        """Return the embeddings of an image, which serve every file of the model."""
        return bytes(self.runtime.library.call("encode_image", *self._prompt, pixels.tobytes(), *pixels.shape[:2]))

    def prompt_tokens(self, pixels: Pixels) -> list[int]:
        """Return the prompt's tokens with this image, for whose Nth embedding the id -1 - N stands."""
        return list(self.runtime.library.call("prompt_tokens", *self._prompt, pixels.tobytes(), *pixels.shape[:2]))

    def logits_after(self, pixels: Pixels, embeddings: bytes, tokens: Sequence[int]) -> Iterator[Logits]:
        """Read the prompt with this image, and yield the logits after each of the tokens that follow it."""
        self.runtime.reset()
        image = (pixels.tobytes(), *pixels.shape[:2])
        self.runtime.skip_to(self.runtime.library.call("read_image", *self._prompt, *image, embeddings, BATCH_TOKENS))
        return self.runtime.feed([TokenRun(0, tokens, len(tokens))])


@contextmanager
def open_viewer(engine: Engine, model: Path, prompt: str, *, add_special: bool) -> Iterator[Viewer]:
    with open_runtime(engine, model, length=_CONTEXT) as runtime:
        yield Viewer(engine, runtime, prompt, add_special=add_special)


def require_library(engine: Engine) -> tuple[str, list[str]]:
    """Return the paths of libmtmd and of its headers."""
    layout, include = engine.layout, engine.layout.headers[0].parent
    places = (folder / shared_library("mtmd") for folder in (layout.library.parent, layout.tools))
    library = next(filter(Path.exists, places), None)
    folder = next((at for at in (include, include.parent / "tools/mtmd") if (at / "mtmd-helper.h").exists()), None)
    if not (library and folder):
        is_cached = engine.info.origin in ("git", "source")
        fix = f"delete {layout.tools.parent} to have it built again" if is_cached else "build its mtmd target"
        raise QuantmillError(
            f"engine: llama.cpp {engine.version} lacks libmtmd or its headers, and cannot read an image; {fix}, or "
            "set `projectors: []` on the model"
        )
    return str(library), [str(path) for path in (*layout.headers, folder / "mtmd.h", folder / "mtmd-helper.h")]
