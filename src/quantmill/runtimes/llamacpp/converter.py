"""Running an engine's convert_hf_to_gguf.py."""

import os
import sys
import tempfile
from pathlib import Path

from quantmill.errors import QuantmillError
from quantmill.model import folder, weight_files
from quantmill.runtimes.llamacpp import process
from quantmill.runtimes.llamacpp.core import Engine

_NEWER_ENGINE = "build a newer llama.cpp with `engine: {git: https://github.com/ggml-org/llama.cpp, ref: master}`"
_UNSUPPORTED = {
    "is not supported": ("this model's architecture", _NEWER_ENGINE),
    "pre-tokenizer was not recognized": (
        "this model's tokenizer",
        f"{_NEWER_ENGINE}; or name a converter that knows it with `engine: {{path: DIR, converter: FILE}}`; or, for a "
        "fine-tune, use its base model's tokenizer.json; or name a GGUF of the model as the source",
    ),
    "< vocab_size": (
        "what to do with a tokenizer that has more tokens than the model",
        "call `resize_token_embeddings` and save the model again, or remove the added tokens",
    ),
    "Can not map tensor": ("a tensor", f"load and save the model with transformers to shed it, or {_NEWER_ENGINE}"),
}


class UnsupportedModelError(QuantmillError):
    pass


def convert(engine: Engine, source: Path, output: Path) -> str:
    """Convert without loss, and return the type that the file has."""
    kind = weight_files.lossless_type(source)
    options = ["--outtype", kind.lower()]
    if folder.lost_prediction_layers(source) and keeps_prediction(engine):
        options.append("--no-mtp")
    _run(engine, source, output, *options)
    return kind


def keeps_prediction(engine: Engine) -> bool:
    """Converters that have this flag expect multi-token prediction layers unless it is given. Older ones drop them."""
    return b'"--no-mtp"' in engine.layout.converter.read_bytes()


def _run(engine: Engine, source: Path, output: Path, *options: str) -> None:
    # A source tree's converter needs that tree's gguf-py, which NO_LOCAL_GGUF would hide.
    env = {name: value for name, value in os.environ.items() if name != "NO_LOCAL_GGUF"}
    env |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(engine.threads), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, engine.layout.converter, source, "--outfile", output, *options]
    try:
        process.run(command, env=env, name=engine.layout.converter.name)
    except QuantmillError as error:
        for symptom, (what, fix) in _UNSUPPORTED.items():
            if symptom in str(error):
                message = f"llama.cpp {engine.info.version} does not know {what} ({error}); {fix}"
                raise UnsupportedModelError(message) from error
        raise


def check_support(engine: Engine, source: Path) -> None:
    """Refuse an unknown architecture or tokenizer, given a model's small files alone."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _run(engine, source, Path(scratch) / "vocab.gguf", "--vocab-only", "--outtype", "f16")
        except UnsupportedModelError:
            raise
        except QuantmillError as error:
            # Some architectures read tensors even for this, so only the real conversion can judge them.
            print(f"The converter cannot judge this model without its weights: {error}")
