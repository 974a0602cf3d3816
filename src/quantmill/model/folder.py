"""What a model's files say about it, and a folder that shows only those that are pinned."""

import json
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from quantmill import files
from quantmill.config.fields import as_list
from quantmill.errors import QuantmillError
from quantmill.model.weight_files import safetensors_header
from quantmill.records.lock import ModelPin
from quantmill.records.results import WeightsResult
from quantmill.system import hub

WEIGHT_SETS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
INDEX = ".index.json"


def read_json(path: Path) -> dict[str, Any]:
    text = files.read_text(path)
    try:
        content = json.loads(text)
    except ValueError as error:
        raise QuantmillError(f"{path} is not valid JSON ({error}); correct it or download it again") from error
    if not isinstance(content, dict):
        raise QuantmillError(f"{path} is not a JSON object; correct it or download it again")
    return content


def front_matter(card: Path, loader: Any = yaml.BaseLoader) -> dict[str, Any]:
    """To the default loader, the language `no` is no boolean."""
    block = re.match(r"\s*---\n(.*?)\n---\s*$", files.read_text(card), re.DOTALL | re.MULTILINE)
    try:
        keys = yaml.load(block[1], loader) if block else None
    except (yaml.YAMLError, ValueError) as error:
        raise QuantmillError(
            f"the front matter of {card} is not YAML, so its licence is unknown; correct it"
        ) from error
    return keys if isinstance(keys, dict) else {}


def not_a_decoder(source: str, what: str) -> QuantmillError:
    return QuantmillError(
        f"{source} is {what}, and quantmill measures how a model predicts the next token; "
        "name a decoder-only language model"
    )


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model keeps the settings of its language model one level down."""
    return config | dict(config.get("text_config") or {})


def quantization(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config.get("quantization_config") or text_config(config).get("quantization_config") or {})


def lost_prediction_layers(folder: Path) -> bool:
    """Whether a model should have multi-token prediction layers and has none. transformers drops them when it saves."""
    declared = str(read_json(folder / "config.json").get("model_type")).startswith(("qwen3_next", "qwen3_5"))
    shards = list(folder.glob("*.safetensors"))
    return bool(declared and shards) and not any("mtp." in name for path in shards for name in safetensors_header(path))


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
    hidden = [] if weights else [*pin.weight_files, *(single + INDEX for single in WEIGHT_SETS)]
    shown = [file for file in pin.files if file not in hidden and (trusted or not file.endswith(".py"))]
    source = locate(pin, shown)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / name  # converters name the model after its folder
        folder.mkdir()
        for file in shown:
            if file.endswith("config.json"):
                config = read_json(source / file)
                (folder / file).write_text(json.dumps(config if trusted else _without_auto_map(config)))
            elif file == "README.md":
                _write_card(source / file, folder / file)
            else:
                (folder / file).symlink_to(source / file)
        shards = sorted(folder.glob("model-*.safetensors"))
        if shards and not (index := folder / (WEIGHT_SETS[0] + INDEX)).exists():
            places = {key: shard.name for shard in shards for key in safetensors_header(shard)}
            index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
        yield folder


def _write_card(source: Path, target: Path) -> None:
    """Converters copy some of its keys into the GGUF, and fail on one that is not of the type they expect."""
    try:
        typed, plain = front_matter(source, yaml.SafeLoader), front_matter(source)
    except QuantmillError as error:
        print(f"warning: {error}", file=sys.stderr)
        return
    keys = {key: value for key, value in plain.items() if typed.get(key) is not None}
    target.write_text(f"---\n{yaml.safe_dump(keys, sort_keys=False)}---\n")


def stop_at(shown: Path, markers: Sequence[int]) -> None:
    """Have generation from a view, and from what is made of it, end at one of these tokens."""
    path, config = shown / "generation_config.json", text_config(read_json(shown / "config.json"))
    settings = read_json(path) if path.exists() else {"eos_token_id": config.get("eos_token_id")}
    ends = as_list(settings["eos_token_id"]) if settings.get("eos_token_id") is not None else []
    if markers and not set(markers) & set(ends):
        print(f"The chat template ends a turn with token {markers[0]}, which is added to {path.name}", file=sys.stderr)
        path.write_text(json.dumps(settings | {"eos_token_id": [*ends, markers[0]]}))


def _without_auto_map(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_auto_map(value) for key, value in config.items() if key != "auto_map"}


def remote_code_advice(model: WeightsResult) -> str:
    if not model.trust_remote_code and any(file.endswith(".py") for file in model.pin.files):
        return "it comes with code of its own: read that, and set `trust_remote_code: true` on the model"
    return "check the model's files, and that this version of transformers knows it"
