"""This module merges a LoRA or DoRA adapter into its base, one tensor at a time."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from packaging.version import Version
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm

from quantmill.errors import QuantmillError
from quantmill.model import adapters, weight_files
from quantmill.model.folder import read_json
from quantmill.model.shards import Shards
from quantmill.model.streamed import StreamedModel

_NOISE = re.compile(r"modules_to_save\.|token_adapter\.base_layer\.|(?<=_vector)\.weight$")
_ADAPTER_NAME = re.compile(r"\.default(?=(\.weight|\.bias)?$)")  # A state dict has it, and peft's own files do not.
# The language model's layers and head have other names in each class that transformers can load a model with.
_DECODER = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?|model\.)?")
_HEAD = re.compile(r"^(language_model\.)?lm_head(?=\.|$)")
_KEY = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(\.base_layer)*)\.(?P<part>(lora_[AB]\.|token_adapter\.|original_module\.)?\w+)"
)
_FIRST_CHECKED_PEFT = Version("0.22")  # Some earlier versions exchange the rows and columns of stacked experts.

_Parts = dict[str, Tensor]  # These are what an adapter holds for one parameter, such as "lora_A.weight".


def merge(base: Path, adapter: Path, names: list[str], target: Path, *, trust_remote_code: bool = False) -> None:
    """Write the fine-tuned model to `target`. `names` are the adapter's files, whose tokenizer replaces the base's."""
    weights = adapter / next(name for name in adapters.WEIGHT_SETS if name in names)
    pickled = partial(torch.load, map_location="cpu", mmap=True, weights_only=True)
    tensors = load_file(weights) if weights.suffix == ".safetensors" else pickled(weights)
    model = StreamedModel(base, trust_remote_code=trust_remote_code, device="cpu")
    changes = _Merger(model, adapters.read_settings(str(adapter), adapter), tensors).write(Shards(target))
    config = read_json(target / "config.json")
    for part in (config, config.get("text_config") or {}):
        part |= changes
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    _take_tokenizer(adapter, names, target)


class _Merger:
    def __init__(self, model: StreamedModel, settings: adapters.AdapterConfig, tensors: Mapping[str, Tensor]) -> None:
        self._model, self._settings, module = model, settings, model.module
        self._shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
        # An adapter from before transformers 5 has the names that the base's files have.
        self._stored = set(model.checkpoint.keys)
        self._modules = {name.rpartition(".")[0] for name in (*self._shapes, *self._stored)}
        layers = {layer: f"{name}.weight" for name, layer in module.named_modules()}
        self._embeddings, self._head = layers[module.get_input_embeddings()], layers[module.get_output_embeddings()]
        self._is_tied = bool(module.config.tie_word_embeddings) and self._head not in model.sources
        self._decoder = layers[module.get_decoder()].removesuffix("weight")
        self._parts: dict[str, _Parts] = {}
        self._trained_as: dict[str, str] = {}  # The adapter's settings know each parameter by this name.
        for key, plain in weight_files.unwrapped(tensors).items():
            name, part = self._place(plain)
            self._parts.setdefault(name, {})[part] = tensors[key]
        if not any(part.startswith("lora_") for parts in self._parts.values() for part in parts):
            raise QuantmillError(
                "the adapter holds no LoRA matrices, as happens when a sharded run is saved; save it again"
            )

    def write(self, shards: Shards) -> dict[str, object]:
        """Write the merged model, and return the keys of its config that have changed."""
        model, checkpoint, written = self._model, self._model.checkpoint, set[str]()

        def add(stored: Mapping[str, Tensor]) -> None:
            for key, tensor in stored.items():
                shards.add(key, tensor)
            written.update(stored)

        changes = self._write_vocabulary(add)
        for name, parts in tqdm(sorted(self._parts.items()), "Merging", unit="tensor"):
            if name in self._stored and name not in self._shapes:
                add({name: self._merged(name, checkpoint.plain(name), parts)})
            elif model.is_stored_whole(name):
                key = model.sources[name][0]
                add({key: self._merged(name, checkpoint.plain(key), parts)})
            else:
                with model.holding(next((block for block in model.blocks if name.startswith(f"{block}.")), "")):
                    merged = self._merged(name, model.module.get_parameter(name), parts)
                    add(model.stored_form(name, merged.to(checkpoint.dtype)))
                written.update(model.sources[name])
        for key in checkpoint.keys:
            if key not in written:
                shards.add(key, checkpoint.plain(key))
        shards.finish(checkpoint.folder, None)
        return changes

    def _write_vocabulary(self, add: Callable[[Mapping[str, Tensor]], None]) -> dict[str, object]:
        """Write the embeddings and the head, which may have grown, and which training may have untied."""
        model, settings = self._model, self._settings
        own, of_head = self._parts.pop(self._embeddings, {}), self._parts.pop(self._head, {})
        key, head_key = model.sources[self._embeddings][0], model.sources.get(self._head, [self._head])[0]
        embeddings = self._merged(self._embeddings, original := model.checkpoint.plain(key), own)
        if not self._is_tied:
            head = self._merged(self._head, model.checkpoint.plain(head_key), of_head)
        elif settings.ensure_weight_tying and own:
            head = embeddings
        else:  # The head shares the matrix under the embeddings' update, or the one that their trained copy replaced.
            is_copied = any(
                self._own_name(self._embeddings).endswith(f"{name}.weight") for name in settings.modules_to_save or ()
            )
            shared = {part: tensor for part, tensor in own.items() if "lora_" not in part and not is_copied}
            shared |= {"weight": own["original"]} if "original" in own else {}
            head = self._merged(self._head, self._merged(self._embeddings, original, shared), of_head)
        if len(head) != len(embeddings):
            raise QuantmillError(
                f"the adapter leaves {len(embeddings)} embeddings and a head of {len(head)} rows; "
                "save it again with `save_embedding_layers=True`"
            )
        stays_tied = self._is_tied and torch.equal(head, embeddings)
        add({key: embeddings} | ({} if stays_tied else {head_key: head}))
        return {"vocab_size": len(embeddings), "tie_word_embeddings": stays_tied}

    def _place(self, key: str) -> tuple[str, str]:
        """Return the parameter that one of the adapter's tensors changes, and its role there."""
        if not (found := _KEY.fullmatch(_NOISE.sub("", _ADAPTER_NAME.sub("", key)))):
            raise _foreign(key)
        module, part = self._in_base(found["module"]), found["part"]
        if part.startswith(("lora_", "token_adapter.")):
            leaf = "bias" if part.endswith(".bias") else "weight"
            if targeted := self._targeted(
                module, found["module"]
            ):  # peft nests a wrapper for each, the first innermost.
                leaf = dict(enumerate(reversed(targeted))).get(found["wrappers"].count("."), "")
        else:
            leaf = part.removeprefix("original_module.")
            part = "original" if part.startswith("original_module.") else "weight"
        name = f"{module}.{leaf}"
        if name not in self._shapes and name not in self._stored:
            raise _foreign(key)
        whole = (own for own, keys in self._model.sources.items() if keys == [name] and name not in self._shapes)
        name = next(filter(self._model.is_stored_whole, whole), name)
        self._trained_as[name] = f"{found['module']}.{leaf}"
        return name, part

    def _in_base(self, module: str) -> str:
        """Return the base's name for a module of the adapter, which may have been trained on its text model alone."""
        if module in self._modules:
            return module
        if _HEAD.match(module):
            return _HEAD.sub(self._head.removesuffix(".weight"), module)
        return _DECODER.sub(self._decoder, module)

    def _own_name(self, name: str) -> str:
        return self._trained_as.get(name, name)

    def _targeted(self, module: str, trained_as: str) -> list[str]:
        """List the last names of a module's parameters that `target_parameters` names, in the module's order."""
        ends = tuple(f".{name}" for name in self._settings.target_parameters or ())
        leaves = (name.rpartition(".")[2] for name in self._shapes if ends and name.rpartition(".")[0] == module)
        return [leaf for leaf in leaves if f".{trained_as}.{leaf}".endswith(ends)]

    def _merged(self, name: str, original: Tensor, parts: _Parts) -> Tensor:
        if not parts:
            return original
        weights = parts.get("weight", original).to(torch.float32, copy=True)
        may_grow = name in (self._embeddings, self._head)
        if weights.shape[may_grow:] != original.shape[may_grow:]:
            raise _misfit(name, weights.shape, original.shape)
        if (rows := parts.get("token_adapter.trainable_tokens_delta")) is not None:
            weights[self._token_indices(name, len(weights))] = rows.float()
        if (bias := parts.get("lora_B.bias")) is not None:
            rank = self._rank(name.removesuffix("bias") + "weight")
            weights += self._settings.scale(self._own_name(name).removesuffix(".bias"), rank) * bias.float()
        if any(part.startswith(("lora_A", "lora_B.weight", "lora_embedding", "lora_mag")) for part in parts):
            self._add_update(name, weights, parts)
        if not (merged := weights.to(original.dtype)).isfinite().all():
            raise QuantmillError(f"with the adapter, {name} holds NaN or infinite values; name a sound checkpoint")
        return merged

    def _add_update(self, name: str, weights: Tensor, parts: _Parts) -> None:
        """Add B times A to the weights. DoRA then gives each output the length that it has learnt."""
        is_table = "lora_embedding_A" in parts
        pair = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        if lacking := [part for part in pair if part not in parts]:
            raise QuantmillError(f"the adapter has no {lacking[0]} for {name}; save or download it again")
        down, up = (parts[part].float() for part in pair)
        count = len(weights) if weights.dim() == 3 else 1
        view = weights.mT if self._is_transposed(name, weights, up, is_table=is_table) else weights
        if view.shape[-2:] != (len(up), down.shape[-1]) or up.shape[-1] != len(down) or len(down) % count:
            raise _misfit(name, torch.Size([len(up), down.shape[-1]]), view.shape[-2:])
        scale = self._settings.scale(self._own_name(name).removesuffix(".weight"), len(down) // count)
        for index, matrix in enumerate(view if weights.dim() == 3 else [view]):
            matrix.addmm_(up[:, index::count], down.chunk(count)[index], alpha=scale)
        if (lengths := parts.get("lora_magnitude_vector")) is not None:
            view *= (lengths.float().flatten() / view.norm(dim=1))[:, None]

    def _is_transposed(self, name: str, weights: Tensor, up: Tensor, *, is_table: bool) -> bool:
        """Say whether the parameter has its inputs before its outputs."""
        if weights.dim() < 3:
            return is_table or bool(self._settings.fan_in_fan_out and name != self._head)
        if weights.shape[1] != weights.shape[2]:
            return len(up) != weights.shape[1]
        if Version((self._settings.peft_version or "0").partition("@")[0]) < _FIRST_CHECKED_PEFT:
            raise QuantmillError(f"this version of peft leaves it open how {name} is updated; {adapters.MERGE_IT}")
        return bool(getattr(self._model.module.get_submodule(name.rpartition(".")[0]), "is_transposed", False))

    def _rank(self, name: str) -> int:
        return len(self._parts[name]["lora_A.weight"])

    def _token_indices(self, name: str, rows: int) -> list[int]:
        given = self._settings.trainable_token_indices or []
        if isinstance(given, dict):
            ends = (indices for layer, indices in given.items() if self._own_name(name).endswith(f"{layer}.weight"))
            given = next(ends, next(iter(given.values())))  # A tied head has the embeddings' tokens.
        if max(given, default=rows) >= rows:
            raise QuantmillError(
                f"the adapter trains tokens that {name} lacks; save it with `save_embedding_layers=True`"
            )
        return given


def _foreign(key: str) -> QuantmillError:
    return QuantmillError(f"the base has no place for the adapter's {key}; name the model that it was trained on")


def _misfit(name: str, found: torch.Size, expected: torch.Size) -> QuantmillError:
    return QuantmillError(
        f"the adapter has the shape {list(found)} for {name}, and the base has {list(expected)}; "
        "name the model that it was trained on"
    )


def _take_tokenizer(adapter: Path, names: list[str], target: Path) -> None:
    """Put the adapter's tokenizer and templates, if it has any, in the place of the base's."""
    config = read_json(adapter / "tokenizer_config.json") if "tokenizer_config.json" in names else {}
    has_template = config.get("chat_template") or any(map(adapters.TEMPLATE_FILES.fullmatch, names))
    for path in list(target.rglob("*")):
        is_template = adapters.TEMPLATE_FILES.fullmatch(str(path.relative_to(target)))
        if (has_template and is_template) or (config and path.name in ("special_tokens_map.json", "added_tokens.json")):
            path.unlink()
    for name in (name for name in names if not name.startswith("adapter_")):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(adapter / name, target / name)
    if config and "tokenizer.json" in names:  # Converters that read tokenizer.model look for added tokens here.
        added = {str(token.pop("id")): token for token in read_json(adapter / "tokenizer.json").get("added_tokens", ())}
        (target / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added} | config, indent=2))
