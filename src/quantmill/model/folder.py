"""The files of a model: which to use, what they say about it, and a folder that shows only those."""

import json
import math
import struct
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantmill import decoding, files, hub
from quantmill.errors import QuantmillError
from quantmill.lock import GGUF_SHAPE, ModelPin, PinnedFile, Shape
from quantmill.records.results import WeightsResult

_WEIGHT_SETS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_READABLE = ("mxfp4", "fp8", "compressed-tensors")
_INDEX = ".index.json"
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tekken.json", ".model", ".tiktoken")


def read_json(path: Path) -> dict[str, Any]:
    text = decoding.read_text(path)
    try:
        content = json.loads(text)
    except ValueError as error:
        raise QuantmillError(f"{path} is not valid JSON ({error}); correct it or download it again") from error
    if not isinstance(content, dict):
        raise QuantmillError(f"{path} is not a JSON object; correct it or download it again")
    return content


def choose_files(source: str, names: Collection[str], locate: Callable[[str], Path]) -> list[str]:
    """One set of weights, and the small files that describe it."""
    if "config.json" not in names:
        raise QuantmillError(f"{source} has no config.json; name a model in the transformers format")
    for single in _WEIGHT_SETS:
        if single in names:
            weights = [single]
            break
        if (index := single + _INDEX) in names:
            weights = [index, *set(read_json(locate(index)).get("weight_map", {}).values())]
            if lost := sorted(set(weights) - set(names)):
                raise QuantmillError(f"{source} lacks {lost[0]}, which {index} lists; download that file")
            break
    else:
        raise QuantmillError(f"{source} has no {' or '.join(_WEIGHT_SETS)}, whole or in shards; add the weights")
    if not any(name.endswith(_TOKENIZER_FILES) for name in names):
        raise QuantmillError(f"{source} has no tokenizer.json or tokenizer.model; add the model's tokenizer files")
    small = [name for name in names if name.endswith(_SMALL_SUFFIXES) or name == "README.md"]
    return sorted(weights + [name for name in small if not name.endswith(_INDEX)])


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model keeps the settings of its language model one level down."""
    return config | dict(config.get("text_config") or {})


def quantization(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config.get("quantization_config") or text_config(config).get("quantization_config") or {})


def read_shape(source: str, config_path: Path) -> Shape:
    top = read_json(config_path)
    config = text_config(top)
    if not top.get("architectures"):
        raise QuantmillError(f'the config.json of {source} has no "architectures"; add the model\'s class to it')
    if (settings := quantization(top)) and settings.get("quant_method") not in _READABLE:
        raise QuantmillError(
            f"{source} is already quantized with {settings.get('quant_method')}, which quantmill cannot read; "
            f"name a release that is unquantized, or in one of {', '.join(_READABLE)}"
        )

    def number(*keys: str) -> int | None:
        return next((config[key] for key in keys if isinstance(config.get(key), int)), None)

    return Shape(
        architecture=top["architectures"][0],
        layers=number("num_hidden_layers", "n_layer", "num_layers"),
        hidden_size=number("hidden_size", "n_embd", "d_model"),
        vocab_size=number("vocab_size"),
        context=number("max_position_embeddings", "n_positions", "max_seq_len"),
        quantization=settings.get("quant_method"),
    )


def safetensors_header(path: Path) -> dict[str, Any]:
    """The tensors of a file, after checking that all their bytes are there."""
    size_bytes = path.stat().st_size
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            tensors: dict[str, Any] = json.loads(file.read(min(length, 100_000_000)))
        tensors.pop("__metadata__", None)
        needed = 8 + length + max(tensor["data_offsets"][1] for tensor in tensors.values())
    except (ValueError, struct.error) as error:
        raise QuantmillError(
            f"{path} is not a safetensors file (a Git LFS pointer, or cut short); download it again"
        ) from error
    if size_bytes < needed:
        raise QuantmillError(f"{path} is truncated, at {size_bytes} of {needed} bytes; download it again")
    return tensors


def lossless_type(folder: Path) -> str:
    """The GGUF type that holds most of the unquantized weights exactly."""
    elements: Counter[str] = Counter()
    for path in folder.glob("*.safetensors"):
        for name, tensor in safetensors_header(path).items():
            if tensor["dtype"] in ("BF16", "F16", "F32", "F64") and "scale" not in name:
                elements[tensor["dtype"]] += math.prod(tensor["shape"])
    if elements:
        return next(dtype if dtype in ("BF16", "F16") else "F32" for dtype, _ in elements.most_common(1))
    config = read_json(folder / "config.json")
    return {"bfloat16": "BF16", "float16": "F16"}.get(str(config.get("dtype") or config.get("torch_dtype")), "F32")


def lost_prediction_layers(folder: Path) -> bool:
    """Whether a model should have multi-token prediction layers and has none. transformers drops them when it saves."""
    declared = str(read_json(folder / "config.json").get("model_type")).startswith(("qwen3_next", "qwen3_5"))
    shards = list(folder.glob("*.safetensors"))
    return bool(declared and shards) and not any("mtp." in name for path in shards for name in safetensors_header(path))


def pin_local(source: str) -> ModelPin:
    root = Path(source).expanduser()
    if root.is_file() and root.suffix == ".gguf":
        with root.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise QuantmillError(
                    f"{source} is not a GGUF file (a Git LFS pointer, or cut short); download it again"
                )
        return ModelPin(source=source, commit=None, files=_hashed([root]), shape=GGUF_SHAPE)
    if not root.is_dir():
        raise QuantmillError(
            f"{source} is not a folder; name the one with config.json, or a GGUF file. "
            f"Relative paths start from {Path.cwd()}"
        )
    names = [path.name for path in root.iterdir() if path.is_file() and not path.name.startswith(".")]
    chosen = [root / name for name in choose_files(source, names, root.joinpath)]
    shape = read_shape(source, root / "config.json")
    for path in chosen:
        if path.suffix == ".safetensors":
            safetensors_header(path)
    return ModelPin(source=source, commit=None, files=_hashed(chosen), shape=shape)


def _hashed(paths: list[Path]) -> dict[str, PinnedFile]:
    hashed = zip(paths, files.digests(paths), strict=True)
    return {path.name: PinnedFile(bytes=path.stat().st_size, sha256=digest) for path, digest in hashed}


def gguf_of(pin: ModelPin) -> Path:
    """The first shard, if there are several."""
    names = sorted(pin.files)
    if pin.commit:
        return hub.download(pin, names) / names[0]
    return Path(pin.source).expanduser().absolute().with_name(names[0])


def locate(pin: ModelPin, names: list[str]) -> Path:
    """The folder that holds these files, which are fetched if the cache lacks them."""
    return hub.download(pin, names) if pin.commit else Path(pin.source).expanduser().absolute()


@contextmanager
def view(model: WeightsResult, name: str, *, weights: bool) -> Iterator[Path]:
    """A temporary folder of links to the pinned files, and to nothing else.

    Converters take every weight file they see, and some pass `trust_remote_code=True` unasked. Unless the config
    allows a model's code, neither the code nor the `auto_map` entries that lead to it are in the view.
    """
    pin, trusted = model.pin, model.trust_remote_code
    hidden = [] if weights else [*pin.weight_files, *(single + _INDEX for single in _WEIGHT_SETS)]
    shown = [file for file in pin.files if file not in hidden and (trusted or not file.endswith(".py"))]
    source = locate(pin, shown)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / name  # converters name the model after its folder
        folder.mkdir()
        for file in shown:
            if file.endswith("config.json"):
                config = read_json(source / file)
                (folder / file).write_text(json.dumps(config if trusted else _without_auto_map(config)))
            else:
                (folder / file).symlink_to(source / file)
        yield folder


def _without_auto_map(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_auto_map(value) for key, value in config.items() if key != "auto_map"}


def remote_code_advice(model: WeightsResult) -> str:
    if not model.trust_remote_code and any(file.endswith(".py") for file in model.pin.files):
        return "it comes with code of its own: read that, and set `trust_remote_code: true` on the model"
    return "check the model's files, and that this version of transformers knows it"
