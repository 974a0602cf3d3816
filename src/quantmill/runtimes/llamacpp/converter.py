"""This module runs an engine's convert_hf_to_gguf.py, and explains the models that it refuses."""

import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.model import folder, sentence_pieces, trainer_faults, weight_files
from quantmill.records.results import WeightsResult
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import process

_log = logging.getLogger(__name__)

_NEWEST = "`engine: {git: https://github.com/ggml-org/llama.cpp, ref: master}`"
# No advice here has transformers load and save the model, as it fills any tensor that it does not find at random.
_UNSUPPORTED = {
    "is not supported": (
        "this model's architecture",
        "{newer}; or, for safetensors variants alone, set `reference: transformers` on the model",
    ),
    "pre-tokenizer was not recognized": (
        "this model's tokenizer",
        "{newer}; or name a converter that knows it with `engine: {path: DIR, converter: FILE}`; or, for a fine-tune "
        "that was trained with its base model's tokenizer, use that tokenizer.json; or name a GGUF of the model as "
        "the source",
    ),
    r"(File not found:|Missing) .*tokenizer\.model": (
        "how to read this model's tokenizer without a tokenizer.model",
        "copy that file from the model that this one was trained from",
    ),
    "< vocab_size": (
        "what to do with a tokenizer that has more tokens than the model",
        "the model cannot have been trained on the extra ones, so use the tokenizer files from before they were added",
    ),
    r"Can not map tensor '\S*\.(lora_|base_layer\.)": (
        "the tensors of a LoRA adapter that is not merged",
        "save the model from its trainer again after peft's `merge_and_unload`; deleting them would undo the training",
    ),
    "Can not map tensor": (
        "a tensor",
        "if it is no part of the language model, as a value head is not, delete it from a copy of the weights; if "
        "every name has the same extra prefix, remove that in a copy; otherwise {newer}",
    ),
}


class UnsupportedModelError(QuantmillError):
    pass


@contextmanager
def readable(model: WeightsResult, name: str, beside: Path, repairs: list[str]) -> Iterator[Path]:
    """Yield a model's folder as converters can read it, and add to `repairs`. Any copy is made `beside` that path."""
    with folder.view(model, name, weights=True, repairs=repairs) as source:
        repairs += rope_repairs(source) + sentence_pieces.missing_files(source)[1]
        if wrapped := weight_files.wrapped_name(source):
            repairs.append(f"{trainer_faults.WRAPPED}, as in {wrapped}, and are renamed")
        if not (wrapped or _needs_unpacking(source)):
            yield source
            return
        from quantmill.model import shards

        with files.local_scratch(beside) as scratch:
            shards.write_unpacked(source, scratch / source.name)
            yield scratch / source.name


def _needs_unpacking(source: Path) -> bool:
    """Say whether converters may misread a quantized model. They know only some forms of each format."""
    config = folder.read_json(source / "config.json")
    if config.get("model_type") == "deepseek_v4":  # Its own converter reads it as it is released.
        return False
    return folder.quantization(config).get("quant_method") == "compressed-tensors" or folder.has_unusual_fp8(source)


def convert(engine: Engine, source: Path, output: Path) -> str:
    """Convert without loss, and return the type that the file has."""
    kind = weight_files.lossless_type(source)
    _run(engine, source, output, "--outtype", kind.lower(), *prediction_options(engine, source))
    return kind


def convert_projector(engine: Engine, source: Path, output: Path, kind: str) -> None:
    """Convert a multimodal model's encoders, and what maps their output to its embeddings."""
    _run(engine, source, output, "--mmproj", "--outtype", kind.lower())


def prediction_options(engine: Engine, source: Path) -> list[str]:
    """Return the options that stop the converter from expecting prediction layers which the model has lost."""
    return ["--no-mtp"] if folder.lost_prediction_layers(source) and keeps_prediction(engine) else []


def keeps_prediction(engine: Engine) -> bool:
    """Say whether the converter expects multi-token prediction layers unless told otherwise. Older ones drop them."""
    return b'"--no-mtp"' in engine.layout.converter.read_bytes()


def rope_repairs(source: Path) -> list[str]:
    """Describe what `convert` mends in the settings of a model's rotary embedding."""
    keys = " and ".join(trainer_faults.moved_rope_keys(folder.text_config(folder.read_json(source / "config.json"))))
    return [f"some converters would miss settings of its rotary embedding, so they are given {keys}"] if keys else []


@contextmanager
def _completed(source: Path) -> Iterator[Path]:
    """Yield a folder of links to a model, with the files and the keys of config.json that converters would miss."""
    config = folder.read_json(source / "config.json")
    replaced = sentence_pieces.missing_files(source)[0]
    if moved := trainer_faults.moved_rope_keys(folder.text_config(config)):
        # transformers would move the keys again. It leaves `llm_config` alone, and converters lay that over the rest.
        section = "text_config" if config.get("text_config") else "llm_config"
        replaced["config.json"] = json.dumps(config | {section: (config.get(section) or {}) | moved}).encode()
    with tempfile.TemporaryDirectory() as scratch:
        shown = Path(scratch) / source.name
        shown.mkdir()
        for path in source.absolute().iterdir():
            if path.name not in replaced:
                (shown / path.name).symlink_to(path)
        for name, content in replaced.items():
            (shown / name).write_bytes(content)
        yield shown


def newer_engine(engine: Engine) -> str:
    """Advise on getting a llama.cpp that is newer than this engine."""
    if engine.info.origin == "release":
        return (
            "move to the newest release of llama.cpp with `quantmill lock --update`, which also renews the models' "
            f"pins; if that is too old too, name a nightly build as the engine's `release`, or write {_NEWEST}"
        )
    if engine.info.origin == "git":
        return (
            f"move to a newer llama.cpp with `quantmill lock --update`, which also renews the models' pins; if the "
            f"engine's `ref` is a tag or a commit, first change it, as in {_NEWEST}"
        )
    return f"get a newer llama.cpp by putting `engine: {{release: latest}}` or {_NEWEST} in the config"


def _run(engine: Engine, source: Path, output: Path, *options: str) -> None:
    # A source tree's converter needs that tree's gguf-py, which NO_LOCAL_GGUF would hide.
    env = {name: value for name, value in os.environ.items() if name != "NO_LOCAL_GGUF"}
    env |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(engine.threads), "PYTHONDONTWRITEBYTECODE": "1"}
    env["PYTHONHASHSEED"] = "0"  # The names of chat templates are written in the order of a set.
    with _completed(source) as shown:
        command = [sys.executable, engine.layout.converter, shown, "--outfile", output, *options]
        try:
            process.run(command, env=env, name=engine.layout.converter.name)
        except QuantmillError as error:
            for symptom, (what, fix) in _UNSUPPORTED.items():
                if re.search(symptom, str(error)):
                    advice = fix.replace("{newer}", newer_engine(engine))
                    message = f"llama.cpp {engine.info.version} does not know {what} ({error}); {advice}"
                    raise UnsupportedModelError(message) from error
            raise


def convert_vocabulary(engine: Engine, source: Path, output: Path) -> None:
    """Write a GGUF that has a model's metadata and no tensors, given its small files alone."""
    _run(engine, source, output, "--vocab-only", "--outtype", "f16")


def check_support(engine: Engine, source: Path) -> None:
    """Refuse an unknown architecture or tokenizer, given a model's small files alone."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            convert_vocabulary(engine, source, Path(scratch) / "vocab.gguf")
        except UnsupportedModelError:
            raise
        except QuantmillError as error:
            # Some architectures read tensors even for this, so only the real conversion can judge them.
            _log.info("The converter cannot judge this model without its weights: %s", error)
