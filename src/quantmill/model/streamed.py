"""A transformers model that holds one block at a time, so that its memory does not grow with its depth."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from quantmill.errors import QuantmillError
from quantmill.runtime import Logits

_OUTSIDE_BLOCKS = ""


class StreamedModel:
    """Runs in float32. Embeddings and the head stay loaded; a block is read as it is reached and then dropped."""

    def __init__(self, folder: Path, *, trust_remote_code: bool = False, device: str | None = None) -> None:
        transformers.logging.disable_progress_bar()
        self._model = _empty_model(folder, trust_remote_code)
        self._blocks = dict(_blocks(self._model))
        self._stored = self._index(folder)
        self.device = device or self._roomy_device()
        self._load(_OUTSIDE_BLOCKS)
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        for name, block in self._blocks.items():
            block.register_forward_pre_hook(partial(self._before_block, name))
            block.register_forward_hook(_after_block)

    def logits(self, tokens: Sequence[int], *, rounded: bool = False) -> Logits:
        """With `rounded`, whatever enters a matrix is first rounded to bfloat16, as llama.cpp does for such weights."""
        with torch.no_grad(), ExitStack() as hooks:
            for module in self._model.modules() if rounded else ():
                if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_pre_hook(_round_inputs))
            output = self._model(input_ids=torch.tensor([tokens], device=self.device), use_cache=False)
        return output.logits[0].float().cpu().numpy()  # type: ignore[no-any-return]

    def _before_block(self, name: str, _block: nn.Module, _inputs: Any) -> None:
        self._load(name)

    def _owner(self, parameter: str) -> str:
        parts = parameter.split(".")
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts)))
        return next((prefix for prefix in prefixes if prefix in self._blocks), _OUTSIDE_BLOCKS)

    def _index(self, folder: Path) -> dict[str, dict[Path, list[str]]]:
        """For each block, the stored tensors that transformers would load into it, by file."""
        transforms = get_model_conversion_mapping(self._model)
        renamings = [entry for entry in transforms if isinstance(entry, loading.WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, loading.WeightConverter)]
        expected, prefix = self._model.state_dict(), self._model.base_model_prefix
        stored: dict[str, dict[Path, list[str]]] = {}
        for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
            for key in _open(path):
                target = loading.rename_source_key(key, renamings, converters, prefix, expected)[0]
                if (target := target if target in expected else key) in expected:
                    stored.setdefault(self._owner(target), {}).setdefault(path, []).append(key)
        return stored

    def _load(self, block: str) -> None:
        tensors: dict[str, Any] = {}
        for path, keys in self._stored.get(block, {}).items():
            tensors |= _open(path, keys)
        transforms: list[Any] = get_model_conversion_mapping(self._model)  # they hold state, so each load has its own
        settings = LoadStateDictConfig(device_map={"": self.device}, dtype=torch.float32, weight_mapping=transforms)
        report, _ = loading.convert_and_load_state_dict_in_model(self._model, tensors, settings)
        if block == _OUTSIDE_BLOCKS:
            self._model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
        for name, parameter in self._model.named_parameters():
            if parameter.is_meta and name.startswith(block) and self._owner(name) == block:
                raise QuantmillError(
                    f"the weights have no tensor of shape {list(parameter.shape)} for {name}; "
                    "check that config.json belongs to these weights"
                )

    def _roomy_device(self) -> str:
        """The GPU, if what stays loaded fits there beside the largest block and its copy while it is converted."""
        if not torch.cuda.is_available():
            return "cpu"
        block_bytes = [_size_bytes(block) for block in self._blocks.values()]
        needed = _size_bytes(self._model) - sum(block_bytes) + 2 * max(block_bytes, default=0)
        return "cuda" if needed < 0.7 * torch.cuda.mem_get_info()[0] else "cpu"


def _after_block(block: nn.Module, _inputs: Any, _output: Any) -> None:
    for module in block.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, _on_meta(module, name, parameter))


def _round_inputs(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.bfloat16().float() if torch.is_tensor(x) and x.dtype == torch.float32 else x for x in inputs)


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def _empty_model(folder: Path, trust_remote_code: bool) -> Any:
    """The model without its parameters. Buffers that no checkpoint holds, such as rotary frequencies, are real."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta):
        named = getattr(transformers, (config.architectures or [""])[0], None)
        if named is not None and isinstance(config, named.config_class):
            return named._from_config(config, **options).eval()
        automatic = transformers.AutoModelForCausalLM
        return automatic.from_config(config, trust_remote_code=trust_remote_code, **options).eval()


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost module lists."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")


def _open(path: Path, keys: Sequence[str] | None = None) -> dict[str, Any]:
    """Tensors that are read only when used. A pickle is loaded without running its code."""
    if path.suffix == ".bin":
        tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        return {key: tensors[key] for key in keys or tensors}
    file = safe_open(path, framework="pt")
    return {key: file.get_slice(key) for key in keys or file.keys()}


def _size_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())
