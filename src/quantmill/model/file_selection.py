"""This module chooses which of a model's files to use, and refuses the kinds of model that cannot be used."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from quantmill import files
from quantmill.config.gguf_types import shard_names
from quantmill.config.methods import MLX
from quantmill.errors import QuantmillError
from quantmill.formats import mlx_families
from quantmill.model import adapters, folder, trainer_faults, weight_files
from quantmill.records.lock import (
    ADAPTER_CONFIG,
    ADAPTER_SHAPE,
    GGUF_SHAPE,
    WEIGHT_SUFFIXES,
    ModelPin,
    PinnedFile,
    Shape,
)
from quantmill.system import hub

_READABLE = ("mxfp4", "fp8", "compressed-tensors")
_SINQ, _SINQ_SIDECAR = "sinq", ".index.json.meta.json"
_MEASURABLE = (*_READABLE, _SINQ, MLX)  # A variant may be in these too, although a model may not.
_MODELOPT_CONFIG = "hf_quant_config.json"
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tekken.json", ".model", ".tiktoken")
_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_LICENCE = re.compile(r"licen[cs]e|notice", re.IGNORECASE)
_OF_THE_MODEL = re.compile(
    r"README\.md|(generation_|\w*processor_|hf_quant_)?config\.json|.*\.(safetensors|bin|index\.json(\.meta\.json)?|model|tiktoken|jinja)"
    r"|(tokenizer\w*|special_tokens_map|added_tokens|vocab|merges|tekken|chat_template)\.(json|txt)"
)
_WRITES_TEXT = re.compile(r"ForCausalLM|LMHeadModel|ForConditionalGeneration")
_OTHER_HEAD = re.compile(r"(For(MaskedLM|PreTraining|\w+Classification|QuestionAnswering|MultipleChoice|CTC)|Model)$")
_TOWERS = {"vision_config": "vision", "visual": "vision", "audio_config": "audio"}


def is_adapter(names: Collection[str]) -> bool:
    """Say whether a folder is an adapter. One that also has a model's weights was merged already."""
    return ADAPTER_CONFIG in names and not any(_WEIGHTS.fullmatch(name) for name in names)


def check_listing(source: str, names: Collection[str]) -> None:
    """Refuse a folder that is no model. Adapters and GGUFs often have their model's config.json, but no weights."""
    lacking = "config.json" if "config.json" not in names else "weights in the transformers format"
    if "config.json" in names and any(_WEIGHTS.fullmatch(name) for name in names):
        return
    if ADAPTER_CONFIG in names:
        fix = "it is an adapter, so name the model that it was trained on"
    elif inside := sorted(name.rpartition("/")[0] for name in names if name.endswith("/config.json")):
        fix = f"name the folder of the model itself, such as {source.rstrip('/')}/{inside[-1]}"
    elif ggufs := sorted(name for name in names if name.endswith(".gguf") and "mmproj" not in name):
        fix = f"name one of its GGUF files, such as {source.rstrip('/')}/{ggufs[0]}"
    elif "config.json" in names:
        return  # `choose_files` says which files it looked for.
    else:
        fix = "name a model in the transformers format"
    raise QuantmillError(f"{source} has no {lacking}; {fix}")


def choose_files(source: str, names: Collection[str], locate: Callable[[str], Path]) -> list[str]:
    """Return the names of one set of weights, and of the small files that describe it."""
    weights = _weights(source, names, locate)
    if not any(name.endswith(_TOKENIZER_FILES) for name in names):
        raise QuantmillError(f"{source} has no tokenizer.json or tokenizer.model; add the model's tokenizer files")
    small = [name for name in names if name.endswith(_SMALL_SUFFIXES) or name == "README.md"]
    return sorted(weights + [name for name in small if not name.endswith(folder.INDEX) and name != ADAPTER_CONFIG])


def _weights(source: str, names: Collection[str], locate: Callable[[str], Path]) -> list[str]:
    """Choose the weights. An index is passed over if none of its files is there, as when it came from another save."""
    stale = None
    for single in folder.WEIGHT_SETS:
        if single in names:
            return [single]
        if (index := single + folder.INDEX) not in names:
            continue
        shards = sorted({*map(str, folder.read_json(locate(index)).get("weight_map", {}).values())})
        lost = [shard for shard in shards if shard not in names]
        if shards and not lost:
            return [index, *shards]
        problem = f"{source} lacks {lost[0]}, which {index} lists" if lost else f"the {index} of {source} is empty"
        stale = QuantmillError(f"{problem}; download that file, or delete the index if it is from another save")
        if lost != shards:
            raise stale
    sets = {tuple(shard_names(name)) for name in names if re.fullmatch(r"model-\d{5}-of-\d{5}\.safetensors", name)}
    if len(sets) > 1:
        raise QuantmillError(f"{source} has shards of {len(sets)} sets and no index to choose by; keep one set")
    for unlisted in sets:
        if lost := [shard for shard in unlisted if shard not in names]:
            raise QuantmillError(f"{source} lacks the shard {lost[0]}; download that file")
        return list(unlisted)
    raise stale or QuantmillError(
        f"{source} has no {' or '.join(folder.WEIGHT_SETS)}, whole or in shards; add the weights"
    )


def _describe(
    source: str,
    names: Collection[str],
    locate: Callable[[str], Path],
    is_quantized: Callable[[str], bool],
    is_variant: bool,
) -> tuple[Shape, list[str]]:
    """Return a model's shape and its files. `is_quantized` looks into a weight file, as a config may be out of date."""
    check_listing(source, names)
    config = folder.read_json(locate("config.json"))
    if _MODELOPT_CONFIG in names and not folder.quantization(config):
        settings = folder.read_json(locate(_MODELOPT_CONFIG)).get("quantization") or {}
        config["quantization_config"] = {"quant_method": "modelopt"} | settings
    if mlx_families.is_quantized(config) and "quant_method" not in folder.quantization(config):
        mode = config[mlx_families.KEY].get("mode", "affine")
        config["quantization_config"] = {"quant_method": MLX if mode == "affine" else f"MLX's {mode}"}
    if any(name.endswith(_SINQ_SIDECAR) for name in names):
        config["quantization_config"] = {"quant_method": _SINQ}
    elif folder.quantization(config).get("quant_method") == _SINQ:
        config["quantization_config"] = {"quant_method": f"a layout of SINQ that has no *{_SINQ_SIDECAR}"}
    chosen = choose_files(source, names, locate)
    if folder.quantization(config) and not any(is_quantized(name) for name in chosen if name.endswith(WEIGHT_SUFFIXES)):
        trainer_faults.drop_quantization(config)
    return read_shape(source, config, _MEASURABLE if is_variant else _READABLE), chosen


def read_shape(source: str, top: dict[str, Any], readable: Collection[str] = _READABLE) -> Shape:
    """Return a model's architecture and sizes, from the content of its config.json."""
    config = folder.text_config(top)
    towers = sorted({kind for key, kind in _TOWERS.items() if top.get(key)})
    if not (top.get("architectures") and isinstance(top["architectures"], list)):
        raise QuantmillError(f'the config.json of {source} has no "architectures"; add the model\'s class to it')
    _check_kind(source, top, wrapper=bool(towers and top.get("text_config")))
    try:
        trainer_faults.merge_rope_blocks(copy.deepcopy(top))
    except QuantmillError as error:
        raise QuantmillError(f"{source}: {error}") from error
    settings = folder.quantization(top)
    method = settings.get("quant_method")
    if method == "modelopt":
        algorithm = str(settings.get("quant_algo"))
        method = "fp8" if algorithm.startswith("FP8") else f"ModelOpt's {algorithm}"
    if settings and method not in readable:
        raise QuantmillError(
            f"{source} is already quantized with {method or 'an unnamed method'}, which quantmill "
            f"cannot read; name a release that is unquantized, or in one of {', '.join(readable)}"
        )

    def number(*keys: str) -> int | None:
        return next((config[key] for key in keys if isinstance(config.get(key), int)), None)

    return Shape(
        architecture=top["architectures"][0],
        layers=number("num_hidden_layers", "n_layer", "num_layers"),
        hidden_size=number("hidden_size", "n_embd", "d_model"),
        vocab_size=number("vocab_size"),
        context=number("max_position_embeddings", "n_positions", "max_seq_len"),
        quantization=method,
        towers=towers,
    )


def _check_kind(source: str, config: Mapping[str, Any], *, wrapper: bool) -> None:
    name = str(config["architectures"][0])
    own_code = "AutoModelForCausalLM" in (config.get("auto_map") or {})
    if config.get("is_encoder_decoder"):
        raise folder.not_a_decoder(source, f"an encoder-decoder model ({name})")
    if _OTHER_HEAD.search(name) and not (_WRITES_TEXT.search(name) or own_code or (wrapper and "Chat" in name)):
        raise folder.not_a_decoder(source, f"an encoder-only model, or one without a language head ({name})")


def pin_hub(repo: str, revision: str, *, is_variant: bool = False) -> ModelPin:
    """Pin a model or an adapter on the Hub, without fetching its weights."""
    commit, listing = hub.model_listing(repo, revision)

    def is_quantized(name: str) -> bool:  # The types in a pickle cannot be read from afar.
        return name.endswith(".bin") or weight_files.is_quantized(hub.tensor_types(repo, commit, name))

    if is_adapter(listing) and not is_variant:
        shape, chosen = ADAPTER_SHAPE, adapters.choose_files(repo, listing)
    else:
        shape, chosen = _describe(
            repo, listing, lambda name: hub.small_file(repo, commit, name), is_quantized, is_variant
        )
    return ModelPin(source=repo, commit=commit, files={name: listing[name] for name in chosen}, shape=shape)


def pin_local(source: str, *, is_variant: bool = False) -> ModelPin:
    root = Path(source).expanduser()
    if root.is_file() and root.suffix == ".gguf":
        weight_files.check([root])
        return ModelPin(source=source, commit=None, files=_hashed(root.parent, [root]), shape=GGUF_SHAPE)
    if not root.is_dir():
        raise QuantmillError(
            f"{source} is not a folder; name the one with config.json, or a GGUF file. "
            f"Relative paths start from {Path.cwd()}"
        )
    inside = [*root.iterdir(), *root.glob(f"{hub.NAMED_TEMPLATES}/*.jinja")]
    if broken := next((path for path in sorted(inside) if is_needed(path.name) and not path.exists()), None):
        raise QuantmillError(f"{broken} is a link to nothing; copy the folder with `cp -L`, or download it again")
    names = [str(path.relative_to(root)) for path in inside if path.is_file() and not path.name.startswith(".")]
    if "config.json" not in names:
        names += [str(path.relative_to(root)) for depth in (1, 2) for path in root.glob("*/" * depth + "config.json")]
    shape, usable = _describe(
        source, names, root.joinpath, lambda name: weight_files.holds_quantized(root / name), is_variant
    )
    # A training run's logs and scripts change while the model does not. Code of its own may read any small file.
    configs = (root / name for name in ("config.json", "tokenizer_config.json") if name in names)
    own_code = any("auto_map" in folder.read_json(path) for path in configs)
    chosen = [root / name for name in usable if own_code or is_needed(name)]
    weight_files.check(path for path in chosen if path.suffix in (".safetensors", ".bin"))
    return ModelPin(source=source, commit=None, files=_hashed(root, chosen), shape=shape)


def pin_local_adapter(source: str) -> ModelPin:
    if not (root := Path(source).expanduser()).is_dir():
        raise QuantmillError(
            f"{source} is not a folder; name the one with {ADAPTER_CONFIG}. Relative paths start from {Path.cwd()}"
        )
    names = [str(path.relative_to(root)) for path in (*root.iterdir(), *root.glob(f"{hub.NAMED_TEMPLATES}/*"))]
    chosen = [root / name for name in adapters.choose_files(source, names)]
    weight_files.check(path for path in chosen if path.name in adapters.WEIGHT_SETS)
    return ModelPin(source=source, commit=None, files=_hashed(root, chosen), shape=ADAPTER_SHAPE)


def is_licence(name: str) -> bool:
    return bool(_LICENCE.match(name))


def is_needed(name: str) -> bool:
    return bool(_OF_THE_MODEL.fullmatch(name))


def _hashed(root: Path, paths: list[Path]) -> dict[str, PinnedFile]:
    hashed = zip(paths, files.digests(paths), strict=True)
    return {
        str(path.relative_to(root)): PinnedFile(bytes=path.stat().st_size, sha256=digest) for path, digest in hashed
    }
