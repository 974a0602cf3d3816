"""This module writes a model's folder, a shard at a time."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from quantmill.model import file_selection, trainer_faults
from quantmill.model.checkpoint import Checkpoint
from quantmill.model.folder import read_json
from quantmill.records.lock import WEIGHT_SUFFIXES

_SHARD_BYTES = 2**29  # A shard's tensors wait in memory until it is full.
_HEAD, _EMBEDDINGS = "lm_head.weight", "embed_tokens.weight"
_LEFT_OUT = (*WEIGHT_SUFFIXES, ".index.json", "README.md", "recipe.yaml", "hf_quant_config.json")


def small_files(source: Path) -> list[Path]:
    """List the files of a model's config, tokenizer, templates, licence and code. A run's own files are left out."""
    found = sorted(path for path in source.rglob("*") if path.is_file() and not path.name.endswith(_LEFT_OUT))
    readers = (path for path in found if path.name.endswith(("config.json", ".py")))
    text = "\n".join(path.read_text(errors="replace") for path in readers)

    def is_named(path: Path) -> bool:
        stem = re.escape(path.stem)
        as_module = rf'("|--){stem}\.[A-Z]|\.{stem} import'  # These are the forms in `auto_map` and in an import.
        return bool(re.search(as_module, text)) if path.suffix == ".py" else path.name in text

    return [
        path
        for path in found
        if file_selection.is_needed(path.name) or file_selection.is_licence(path.name) or is_named(path)
    ]


class Shards:
    def __init__(self, folder: Path, framework: str = "pt") -> None:
        folder.mkdir()
        self.folder, self.sizes, self._framework = folder, dict[str, int](), framework
        self._waiting: dict[str, Tensor] = {}
        self._written: list[list[str]] = []

    def add(self, key: str, tensor: Tensor) -> None:
        if key in self.sizes:
            raise ValueError(f"{key} is written twice")
        if sum(map(self.sizes.__getitem__, self._waiting)) + tensor.nbytes > _SHARD_BYTES:
            self._flush()
        self._waiting[key], self.sizes[key] = tensor.contiguous().to("cpu", copy=True), tensor.nbytes

    def finish(self, source: Path, quantization: Mapping[str, Any] | None) -> None:
        self._flush()
        places: dict[str, str] = {}
        for number, keys in enumerate(self._written, 1):
            name = f"model-{number:05}-of-{len(self._written):05}.safetensors"
            (self.folder / str(number)).rename(self.folder / name)
            places |= dict.fromkeys(keys, name)
        index = {"metadata": {"total_size": sum(self.sizes.values())}, "weight_map": places}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1, sort_keys=True))
        for path in small_files(source):
            (copy := self.folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        config = read_json(source / "config.json")
        trainer_faults.drop_quantization(config)
        is_tied = any(part.get("tie_word_embeddings") for part in (config, config.get("text_config") or {}))
        has_head = any(key.endswith(_HEAD) for key in self.sizes)
        if is_tied and has_head and _has_own_head(source):  # vLLM would ignore the head.
            for part in (config, config.get("text_config") or {}):
                part["tie_word_embeddings"] = False
        config |= {"quantization_config": quantization} if quantization else {}
        (self.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _flush(self) -> None:
        if self._waiting:
            self._written.append(list(self._waiting))
            save_file(self._waiting, path := self.folder / str(len(self._written)), {"format": self._framework})
            path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors lets only the owner read a file.
            self._waiting = {}


def _has_own_head(source: Path) -> bool:
    """Say whether a model stores a head that differs from its embeddings, as it does once an adapter trained either."""
    checkpoint = Checkpoint(source)
    heads, tables = ([key for key in checkpoint.keys if key.endswith(name)] for name in (_HEAD, _EMBEDDINGS))
    if not (heads and tables):
        return False
    head = checkpoint.read(heads[0])
    return not any(head.equal(checkpoint.read(key)) for key in tables)


def write_unpacked(source: Path, target: Path, part: Checkpoint | None = None) -> None:
    """Copy a model's folder with its tensors, or this part of them, unquantized and under their plain names."""
    checkpoint, shards = part or Checkpoint(source), Shards(target)
    for key in checkpoint.keys:
        shards.add(key, checkpoint.plain(key))
    shards.finish(source, None)
