"""This module runs a transformers model that holds one block at a time, so its memory does not grow with depth."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from quantmill.errors import QuantmillError
from quantmill.model import shapes
from quantmill.model.checkpoint import Checkpoint
from quantmill.model.paging import Paged
from quantmill.model.routing import takes_turns
from quantmill.quant import precision

OUTSIDE_BLOCKS = ""  # This names the part with the embeddings and the head

_EXPERT = re.compile(r"experts\.(\d+)\.")
_STACKED_AT_ONCE, _MOST_PIECES = 2**24, 32  # Stacked experts are loaded in pieces of this many weights, or in so many.


class StreamedModel:
    """This model runs in float32, and its parts have no weights except while they are held."""

    def __init__(
        self, folder: Path, *, trust_remote_code: bool = False, device: str | None = None, exact: bool = True
    ) -> None:
        """With `exact` the model uses eager attention, because faster kernels ignore details such as soft caps."""
        transformers.logging.disable_progress_bar()
        self.module = empty_model(folder, trust_remote_code, "eager" if exact else None)
        self.blocks = dict(_blocks(self.module))
        decoder = set(self.module.get_decoder().modules())
        self.decoder_blocks = [name for name, block in self.blocks.items() if block in decoder]
        self._held: set[str] = set()
        self.images: NDArray[Any] | None = None  # In a layer walk, the token id -1 - N stands for row N of these.
        self.paged = False  # With this, the experts of a block that is held stay on the host.
        self._use(Checkpoint(folder))
        if not device:
            device, self.paged = self._roomy_place()
        self.move_to(device)

    def move_to(self, device: str) -> None:
        self.device = device
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    @property
    def head_weights(self) -> Tensor | None:
        return getattr(self.module.get_output_embeddings(), "weight", None)

    def parameters(self, part: str) -> dict[str, Tensor]:
        """Return the parameters of one part by name. A tied parameter is listed once."""
        named = self.blocks[part].named_parameters(part) if part else self.module.named_parameters()
        return {name: parameter for name, parameter in named if part or not self._owner(name)}

    def size_bytes(self, part: str) -> int:
        return sum(parameter.nbytes for parameter in self.parameters(part).values())

    @contextmanager
    def holding(self, part: str) -> Iterator[None]:
        """Read a block, or what lies outside the blocks, and drop it afterwards, unless it is held already."""
        if part in self._held:
            yield
            return
        try:
            self._load(part)
            yield
        finally:
            self._drop(part)

    @contextmanager
    def reading(self, keys: Mapping[str, str]) -> Iterator[None]:
        """Load each of the checkpoint's keys from the stored tensor that it maps to. No part may be held."""
        usual = self.checkpoint
        try:
            self._use(usual.renamed(keys))
            yield
        finally:
            self._use(usual)

    def is_stored_whole(self, name: str) -> bool:
        """Say whether the parameter is one stored tensor, neither split, joined nor transposed."""
        return name in self._whole

    def stored_form(self, name: str, values: Tensor) -> dict[str, Tensor]:
        """Return values for a parameter of the part that was loaded last, as the checkpoint would hold them."""
        if self.is_stored_whole(name):
            return {self.sources[name][0]: values}
        return dict(loading.revert_weight_conversion(self.module, {name: values}))

    def logits(
        self,
        tokens: Sequence[int],
        *,
        rounded: bool = False,
        prepare: Callable[[str], None] = lambda _part: None,
        media: Mapping[str, Any] | None = None,
    ) -> NDArray[np.float32]:
        """Return the logits of these tokens. `prepare` may change each block, and then the head, before it runs.

        With `rounded`, whatever enters a matrix is first rounded to bfloat16, as llama.cpp does for such weights.
        `media` has a processor's other outputs, such as the pixels of an image that some of the tokens stand for.
        """
        media = {
            key: value.to(self.device) if torch.is_tensor(value) else value for key, value in (media or {}).items()
        }

        def before(block: str, *_hook_arguments: Any) -> None:
            self._drop(OUTSIDE_BLOCKS)
            cleanup.callback(self._drop, block)  # A failure leaves no changed block behind.
            self._load(block)
            prepare(block)

        def after(block: str, *_hook_arguments: Any) -> None:
            self._drop(block)
            if block == self.decoder_blocks[-1]:
                hooks.close()  # `prepare` may run the model itself.
                self._load(OUTSIDE_BLOCKS)
                prepare(OUTSIDE_BLOCKS)

        with torch.no_grad(), self.holding(OUTSIDE_BLOCKS), ExitStack() as hooks, ExitStack() as cleanup:
            for name in self.decoder_blocks:
                hooks.enter_context(self.blocks[name].register_forward_pre_hook(partial(before, name)))
                hooks.enter_context(self.blocks[name].register_forward_hook(partial(after, name)))
            for name in self.blocks.keys() - self.decoder_blocks if media else ():  # These are an encoder's.
                cleanup.enter_context(self.blocks[name].register_forward_pre_hook(lambda *_, at=name: self._load(at)))
                cleanup.enter_context(self.blocks[name].register_forward_hook(lambda *_, at=name: self._drop(at)))
            for module in self.module.modules() if rounded else ():
                if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False)):
                    cleanup.enter_context(module.register_forward_pre_hook(_round_inputs))
            output = self.module(input_ids=torch.tensor([tokens], device=self.device), use_cache=False, **media)
        return output.logits[0].float().cpu().numpy()  # type: ignore[no-any-return]

    def _use(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._whole = checkpoint, set[str]()
        self.sources, self._stored = self._index(), dict[str, list[str]]()
        for name, keys in self.sources.items():
            self._stored.setdefault(self._owner(name), []).extend(keys)

    def _owner(self, parameter: str) -> str:
        parts = parameter.split(".")
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts)))
        return next((prefix for prefix in prefixes if prefix in self.blocks), OUTSIDE_BLOCKS)

    def _index(self) -> dict[str, list[str]]:
        """Return, for each parameter and buffer, the stored tensors that transformers would load into it."""
        transforms = get_model_conversion_mapping(self.module)
        renamings = [entry for entry in transforms if isinstance(entry, loading.WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, loading.WeightConverter)]
        expected, prefix = self.module.state_dict(), self.module.base_model_prefix
        sources: dict[str, list[str]] = {}
        for key in self.checkpoint.keys:
            target, converter = loading.rename_source_key(key, renamings, converters, prefix, expected)
            if (name := target if target in expected else key) in expected:
                sources.setdefault(name, []).append(key)
                if converter is None or name != target:
                    self._whole.add(name)
        return sources

    def _load(self, block: str) -> None:
        paged = self._pageable(block) if self.paged else {}
        stacked = {name: [self.sources.get(name, [])] for name in paged}
        stacked |= {name: pieces for name in self.parameters(block) if (pieces := self._pieces(name))}
        apart = {key for name in stacked for key in self.sources.get(name, ())}
        report = self._convert((key for key in self._stored.get(block, ()) if key not in apart), self.device)
        for name, pieces in stacked.items():
            self._stack(name, pieces, paged=name in paged)
        if block == OUTSIDE_BLOCKS:
            self.module.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
        for name, parameter in self.parameters(block).items():
            parameter.requires_grad_(False)
            if parameter.is_meta:
                raise QuantmillError(
                    f"the weights have no tensor of shape {list(parameter.shape)} for {name}; "
                    "check that config.json belongs to these weights"
                )
            if not (parameter.host if isinstance(parameter, Paged) else parameter).sum().isfinite():
                raise QuantmillError(f"{name} holds NaN or infinite values; check the weights, or name a sound copy")
        self._held.add(block)

    def _convert(self, keys: Iterable[str], device: str) -> Any:
        """Have transformers turn these stored tensors into parameters, and return its report."""
        tensors = {key: _Unread(self.checkpoint, key) for key in keys}
        transforms: list[Any] = get_model_conversion_mapping(self.module)  # They hold state, so each load has its own.
        settings = LoadStateDictConfig(device_map={"": device}, dtype=torch.float32, weight_mapping=transforms)
        return loading.convert_and_load_state_dict_in_model(self.module, tensors, settings)[0]

    def _pageable(self, part: str) -> dict[str, Tensor]:
        """Return the experts' matrices. Llama 4 multiplies with all of its experts at once, so it has none."""
        named = self.parameters(part).items()
        modules = {name: self.module.get_submodule(name.rpartition(".")[0]) for name, _ in named}
        return {name: own for name, own in named if own.dim() == 3 and takes_turns(modules[name])}

    def _pieces(self, name: str) -> list[list[str]]:
        """Return the stored tensors of each expert, if the parameter is stacked from too many to convert at once."""
        parameter, found = self.module.get_parameter(name), dict[int, list[str]]()
        if parameter.dim() != 3 or parameter.numel() <= _STACKED_AT_ONCE:
            return []
        for key in self.sources.get(name, ()):
            found.setdefault(int(number[1]) if (number := _EXPERT.search(key)) else -1, []).append(key)
        return [found[index] for index in sorted(found)] if sorted(found) == [*range(len(parameter))] else []

    def _stack(self, name: str, pieces: Sequence[Sequence[str]], *, paged: bool) -> None:
        """Load a parameter of experts a few of its equal pieces at a time. transformers would hold them all twice."""
        path, _, own = name.rpartition(".")
        module, empty = self.module.get_submodule(path), self.module.get_parameter(name)
        device, dtype = ("cpu", self.checkpoint.dtype) if paged else (self.device, torch.float32)
        whole, height = torch.empty(empty.shape, device=device, dtype=dtype), len(empty) // len(pieces)
        count = max(1, len(pieces) // _MOST_PIECES, _STACKED_AT_ONCE // empty[0].numel())
        try:
            for first in range(0, len(pieces), count):
                experts = slice(first * height, (first + count) * height)
                setattr(module, own, nn.Parameter(empty[experts].to(dtype)))
                self._convert((key for keys in pieces[first : first + count] for key in keys), device)
                if getattr(module, own).is_meta:
                    return
                whole[experts] = getattr(module, own).detach()
        finally:
            setattr(module, own, empty)
        setattr(module, own, nn.Parameter(Paged(whole, self.device) if paged else whole, requires_grad=False))

    def _drop(self, part: str) -> None:
        self._held.discard(part)
        emptied = {id(parameter): _on_meta(self.module, "", parameter) for parameter in self.parameters(part).values()}
        for module in self.blocks.get(part, self.module).modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, emptied.get(id(parameter), parameter))

    def _roomy_place(self) -> tuple[str, bool]:
        """Choose the GPU if the model can run there, and say whether its experts must then be paged."""
        if (device := precision.usual_device()) == "cpu":
            return "cpu", False
        outer, free_bytes = self.size_bytes(OUTSIDE_BLOCKS) // 4, precision.free_bytes(device)
        whole = {block: self.size_bytes(block) // 4 for block in self.blocks}
        resident = [count - sum(map(Tensor.numel, self._pageable(block).values())) for block, count in whole.items()]
        for paged, counts in ((False, whole.values()), (True, resident)):
            if shapes.has_room(outer, max(counts, default=0), free_bytes):
                return device, paged
        return "cpu", False


class _Unread:
    """This stands for a stored tensor, which is read only when transformers' loader indexes it."""

    def __init__(self, checkpoint: Checkpoint, key: str) -> None:
        self._read = partial(checkpoint.read, key)

    def __getitem__(self, part: Any) -> Tensor:
        return self._read()[part]


def _round_inputs(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.bfloat16().float() if torch.is_tensor(x) and x.dtype == torch.float32 else x for x in inputs)


def _on_meta(_module: nn.Module, _name: str, parameter: Tensor) -> Any:
    if parameter.is_meta:
        return parameter
    return nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), requires_grad=False)


def empty_model(folder: Path, trust_remote_code: bool, attention: str | None) -> Any:
    """Return the model without its parameters. Only computed buffers, such as rotary frequencies, have values."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    options = {"dtype": torch.float32, "attn_implementation": attention, "experts_implementation": "eager"}
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta):
        named = getattr(transformers, (config.architectures or [""])[0], None)
        if named is not None and isinstance(config, named.config_class):
            return named._from_config(config, **options).eval()
        automatic = transformers.AutoModelForCausalLM
        return automatic.from_config(config, trust_remote_code=trust_remote_code, **options).eval()


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the members of the outermost module lists."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")
