"""This module reads a model's small files, and shows its pinned files, mended, in a folder of their own."""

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
from quantmill.model import trainer_faults, weight_files
from quantmill.records.lock import ModelPin
from quantmill.records.results import WeightsResult
from quantmill.system import hub

WEIGHT_SETS = ("model.safetensors", "pytorch_model.bin")  # The first that a model has is used.
INDEX = ".index.json"
_TEMPLATE, _TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"
_PATH = re.compile(r"^[/.~]|^[^:]*/.*/|\\")  # No Hub id or address looks like this.
_PATH_KEYS = ("name_or_path", "_file")
_STALE_QUANTIZATION = "its config.json has a quantization_config, which is left out since no tensor is quantized"


def read_json(path: Path) -> dict[str, Any]:
    text = files.read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=_with_one_rope_block if path.name == "config.json" else None)
    except ValueError as error:
        raise QuantmillError(f"{path} is not valid JSON ({error}); correct it or download it again") from error
    if not isinstance(content, dict):
        raise QuantmillError(f"{path} is not a JSON object; correct it or download it again")
    return content


def _with_one_rope_block(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a rotary setting that a later key of the same name would undo, as happens to one that is pasted in."""
    content = dict(pairs)
    for key, value in pairs:
        if key.startswith("rope_") and value not in (None, content[key]):
            raise ValueError(f"it has {key} twice")
    return content


def read_json_if_any(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def front_matter(card: Path, loader: Any = yaml.BaseLoader) -> dict[str, Any]:
    """Return the keys atop a model card. The default loader keeps values as text, such as the language `no`."""
    with files.open_text(card) as file:
        # Bytes that are not UTF-8 do no harm in the card's prose, and YAML refuses them among the keys.
        file.reconfigure(errors="surrogateescape")  # type: ignore[attr-defined]
        block = re.match(r"\s*---\n(.*?)\n---\s*$", file.read(), re.DOTALL | re.MULTILINE)
    try:
        keys = yaml.load(block[1], loader) if block else None
    except (yaml.YAMLError, ValueError) as error:
        raise QuantmillError(
            f"the front matter of {card} is not YAML in UTF-8, so its licence is unknown; correct it"
        ) from error
    return keys if isinstance(keys, dict) else {}


def not_a_decoder(source: str, what: str) -> QuantmillError:
    return QuantmillError(
        f"{source} is {what}, and quantmill measures how a model predicts the next token; "
        "name a decoder-only language model"
    )


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the language model, which a multimodal model keeps one level down."""
    return config | dict(config.get("text_config") or {})


def quantization(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config.get("quantization_config") or text_config(config).get("quantization_config") or {})


def has_unusual_fp8(folder: Path) -> bool:
    """Say whether a model has FP8 or unannounced packed tensors, in a layout that other readers may take wrongly."""
    method = quantization(read_json(folder / "config.json")).get("quant_method")
    types = weight_files.dtypes(folder.iterdir())
    if method == "fp8":
        return not weight_files.is_usual_fp8(types)
    return method in (None, "modelopt") and bool(weight_files.packed(types))


def lost_prediction_layers(folder: Path) -> bool:
    """Say whether a model lacks its multi-token prediction layers, which transformers drops when it saves one."""
    declared = str(read_json(folder / "config.json").get("model_type")).startswith(("qwen3_next", "qwen3_5"))
    shards = list(folder.glob("*.safetensors"))
    return bool(declared and shards) and not any("mtp." in name for name in weight_files.dtypes(shards))


def gguf_of(pin: ModelPin) -> Path:
    """Return the path of a pinned GGUF, or of its first shard, and fetch it if the cache lacks it."""
    names = sorted(pin.files)
    if pin.commit:
        return hub.download(pin, names) / names[0]
    return Path(pin.source).expanduser().absolute().with_name(names[0])


def locate(pin: ModelPin, names: list[str]) -> Path:
    """Return the folder that holds these files of a model, and fetch those that the cache lacks."""
    return hub.download(pin, names) if pin.commit else Path(pin.source).expanduser().absolute()


@contextmanager
def view(model: WeightsResult, name: str, *, weights: bool, repairs: list[str] | None = None) -> Iterator[Path]:
    """Yield a temporary folder that shows the pinned files and nothing else. What is mended is added to `repairs`.

    Converters take every weight file they see, and some pass `trust_remote_code=True` unasked. Unless the config
    allows a model's code, neither the code nor the `auto_map` entries that lead to it are in the view.
    """
    pin, trusted = model.pin, model.trust_remote_code
    hidden = [] if weights else [*pin.weight_files, *(single + INDEX for single in WEIGHT_SETS)]
    shown = [file for file in pin.files if file not in hidden and (trusted or not file.endswith(".py"))]
    source, repairs = locate(pin, shown), [] if repairs is None else repairs
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / name  # Converters name the model after its folder.
        for file in shown:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            if file.endswith("config.json"):
                config = read_json(source / file)
                if file in ("config.json", "generation_config.json"):
                    repairs += [
                        new for new in trainer_faults.mend_config(config, pin.shape.vocab_size) if new not in repairs
                    ]
                    if quantization(config) and not pin.shape.quantization:
                        trainer_faults.drop_quantization(config)
                        repairs.append(_STALE_QUANTIZATION)
                elif file == _TOKENIZER_CONFIG and "tokenizer.model" in shown:
                    repairs += trainer_faults.mend_tokenizer_config(config)
                (folder / file).write_text(json.dumps(_shown_settings(config, trusted=trusted)))
            elif file == "README.md":
                _write_card(source / file, folder / file, is_local=not pin.commit)
            else:
                (folder / file).symlink_to(source / file)
        repairs += _settle_templates(folder)
        _settle_index(folder)
        yield folder


def _settle_index(shown: Path) -> None:
    """Give a view's shards an index that says where their tensors are, unless they have one that does."""
    shards, index = sorted(shown.glob("*.safetensors")), shown / (WEIGHT_SETS[0] + INDEX)
    if not shards or (shown / WEIGHT_SETS[0]).exists():
        return
    places = {key: shard.name for shard in shards for key in weight_files.safetensors_header(shard)}
    if read_json_if_any(index).get("weight_map") != places:
        index.unlink(missing_ok=True)  # It is a link to the source's own file.
        index.write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _settle_templates(shown: Path) -> list[str]:
    """Make converters and transformers find the same chat templates in a view, and return the repairs.

    To transformers, template files come before tokenizer_config.json, and a processor's files do not count. To older
    converters, tokenizer_config.json comes first, so the templates are written there.
    """
    config, named = read_json_if_any(shown / _TOKENIZER_CONFIG), sorted(shown.glob(f"{hub.NAMED_TEMPLATES}/*.jinja"))
    in_files = {"default": files.read_text(shown / _TEMPLATE)} if (shown / _TEMPLATE).exists() else {}
    in_files |= {path.stem: files.read_text(path) for path in named}
    stored = config.get("chat_template")
    in_config = trainer_faults.named_templates(stored)
    processor_files = (read_json_if_any(shown / name) for name in ("chat_template.json", "processor_config.json"))
    of_processor = (settings.get("chat_template") for settings in processor_files)
    templates = in_files or in_config or trainer_faults.named_templates(next(filter(None, of_processor), None))
    if named and "default" not in templates and "default" in in_config:
        templates = {"default": in_config["default"]} | templates
        (shown / _TEMPLATE).write_text(templates["default"], encoding="utf-8")

    if not templates:
        return []
    if "chat_template" in config:
        is_missed = in_config != templates or isinstance(stored, dict)
    else:
        is_missed = not (config and (shown / _TEMPLATE).exists())
    if is_missed or named:  # Converters list a folder in no fixed order, which would change the GGUF's bytes.
        (shown / _TOKENIZER_CONFIG).write_text(
            json.dumps(config | {"chat_template": trainer_faults.template_key(templates)})
        )
    repair = (
        f"its chat template is stored where llama.cpp or transformers would miss it, and is put in {_TOKENIZER_CONFIG}"
    )
    return [repair] * is_missed


def _write_card(source: Path, target: Path, *, is_local: bool) -> None:
    """Write a card's keys as text. Converters copy some into the GGUF, and fail on a value of another type."""
    try:
        typed, plain = front_matter(source, yaml.SafeLoader), front_matter(source)
    except QuantmillError as error:
        print(f"warning: {error}", file=sys.stderr)
        return
    keys = {key: value for key, value in plain.items() if typed.get(key) is not None}
    if is_local:
        keys = {key: value for key, value in keys.items() if not names_own_files(key, value)}
    target.write_text(f"---\n{yaml.safe_dump(keys, sort_keys=False)}---\n")


def names_own_files(key: str, value: Any) -> bool:
    """Say whether a key of a local model's card names the data or the folders of its training run."""
    if key.startswith("base_model") and key != "base_model_relation":
        return any(_PATH.search(str(model)) for model in as_list(value))
    return key.startswith("dataset")


def stop_tokens(shown: Path) -> list[int]:
    """Return the tokens at which a model's own settings end generation."""
    ends = read_json_if_any(shown / "generation_config.json").get("eos_token_id")
    if ends is None:
        ends = text_config(read_json(shown / "config.json")).get("eos_token_id")
    return [] if ends is None else as_list(ends)


def stop_at(shown: Path, markers: Sequence[int]) -> None:
    """Make generation from a view, and from what is made of it, end at one of these tokens."""
    path, ends = shown / "generation_config.json", stop_tokens(shown)
    if markers and not set(markers) & set(ends):
        print(f"The chat template ends a turn with token {markers[0]}, which is added to {path.name}", file=sys.stderr)
        path.write_text(json.dumps(read_json_if_any(path) | {"eos_token_id": [*ends, markers[0]]}))


def _shown_settings(config: Any, *, trusted: bool) -> Any:
    """Return settings without the paths of the machine that saved them, and without untrusted code."""
    if not isinstance(config, dict):
        return config
    hidden = [] if trusted else ["auto_map"]
    hidden += [key for key, value in config.items() if key.endswith(_PATH_KEYS) and _PATH.search(str(value))]
    return {key: _shown_settings(value, trusted=trusted) for key, value in config.items() if key not in hidden}


def remote_code_advice(model: WeightsResult) -> str:
    if not model.trust_remote_code and any(file.endswith(".py") for file in model.pin.files):
        return "it comes with code of its own: read that, and set `trust_remote_code: true` on the model"
    return "check the model's files, and that this version of transformers knows it"
