"""The student is a tuned GGUF that runs in transformers, with gradients for its scales, norms and routers.

Its matrices stay integers, and each is decoded only for the product that needs it. Their parameters in the model are
placeholders, which take no memory and are known by their addresses.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from quantmill.methods.tuned.decoding import RoundedModel
from quantmill.methods.tuned.trainable import FloatTensor, QuantizedTensor, Trainable
from quantmill.model import hooks
from quantmill.model.matrices import Matrix
from quantmill.model.stored import StoredTensor
from quantmill.model.streamed import OUTSIDE_BLOCKS
from quantmill.model.values import FLOATS
from quantmill.model.walk import LayerWalk
from quantmill.quant import precision

_PROBE_TOKENS = 8


@dataclass
class _Tables:
    """These are the embeddings and the head, which are not trained."""

    looked_up: dict[str, Tensor]
    multiplied: dict[str, Tensor]


class Student:
    def __init__(self, file: RoundedModel, shapes: Iterable[tuple[int, int]], scratch: Path, room_bytes: int) -> None:
        """Prepare for batches of these numbers of windows and tokens.

        The device holds `room_bytes` of the matrices. The others lie in `scratch`, and are read for each product.
        """
        self.trained: list[Trainable] = []
        self._file, self._scratch, self._room_bytes = file, scratch, room_bytes
        self._model = model = file.model
        self.device = model.device
        self._layers = LayerWalk(model, {*shapes, (1, _PROBE_TOKENS)})
        self._quantized: dict[str, list[QuantizedTensor]] = {}
        self._tables, self._original_tables = _Tables({}, {}), _Tables({}, {})
        self._original: dict[str, Tensor] = {}  # These are the other parameters outside the blocks.
        values: dict[str, Tensor] = {}
        for index, part in [(None, OUTSIDE_BLOCKS), *enumerate(self._layers.blocks)]:
            with torch.no_grad(), model.holding(part):
                values |= self._outer_values() if index is None else self._block_values(index, part)
        self._install(values)

    def hidden_states(self, tokens: Tensor, *, recompute: bool = False) -> Tensor:
        """Return the states that leave the last block. With `recompute`, a backward pass runs each block again."""

        def run(block: str, hidden: Tensor) -> Tensor:
            with self._products(self._tables):
                return self._layers.run(block, hidden)

        with self._products(self._tables):
            hidden = self._layers.embed(tokens.to(self.device)).detach().requires_grad_()
        for block in self._layers.blocks:
            hidden = checkpoint(run, block, hidden, use_reentrant=False) if recompute else run(block, hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the file's logits for states [tokens, width] that leave the last block."""
        with self._products(self._tables):
            return self._layers.logits(hidden[None])[0]

    def original_logits(self, hidden: Tensor) -> Tensor:
        """Return the unquantized model's logits for its own states."""
        parameters = self._model.parameters(OUTSIDE_BLOCKS)
        own = {name: parameters[name].data for name in self._original}
        try:
            for name, values in self._original.items():
                parameters[name].data = values
            with torch.no_grad(), self._products(self._original_tables):
                return self._layers.logits(hidden[None])[0]
        finally:
            for name, values in own.items():
                parameters[name].data = values

    def _products(self, tables: _Tables) -> TorchFunctionMode:
        return _Products(self._addresses, self._quantized, tables)

    def _outer_values(self) -> dict[str, Tensor]:
        parameters, module = self._model.parameters(OUTSIDE_BLOCKS), self._model.module
        tables = (module.get_input_embeddings().weight, self._model.head_weights)
        self._probe = self._layers.embed(torch.arange(_PROBE_TOKENS, device=self.device)[None])
        views, values = self._file.views(None, parameters), {}
        for name, parameter in parameters.items():
            if not any(parameter is table for table in tables):
                values[name], self._original[name] = parameter.data, parameter.data.clone()
                continue
            dtype = torch.bfloat16 if precision.halves(parameter) else torch.float32
            values[name], original = _placeholder(parameter), parameter.data.to(dtype, copy=True)
            for uses in (self._tables, self._original_tables):
                uses.looked_up[name] = uses.multiplied[name] = original
            for view in (view for view in views if view.parameter == name):
                self._file.load_matrix(view, parameters)
                rounded = parameter.data.to(dtype, copy=True)
                if view.is_looked_up:
                    self._tables.looked_up[name] = rounded
                if view.is_multiplied:
                    self._tables.multiplied[name] = rounded
        self._add_norms(None, parameters)
        return values

    def _block_values(self, index: int, part: str) -> dict[str, Tensor]:
        parameters, multiplied = self._model.parameters(part), set[str]()
        views = self._file.views(index, parameters)
        with hooks.MatmulHooks(parameters, lambda name, *_: multiplied.add(name)):
            self._layers.run(part, self._probe)
        self._add_norms(index, parameters)
        values = {name: parameter.data for name, parameter in parameters.items()}
        for name in dict.fromkeys(view.parameter for view in views):
            own = [view for view in views if view.parameter == name]
            stored = [self._file.rounded[view.name] for view in own]
            is_whole = sum(view.shape[1] for view in own) == own[0].view(parameters).shape[1]
            if name in multiplied and is_whole and not any(tensor.kind in FLOATS for tensor in stored):
                self._quantized[name] = list(map(self._unpacked, stored, own))
                self.trained += self._quantized[name]
                values[name] = _placeholder(parameters[name])
                continue
            for view in own:
                self._file.load_matrix(view, parameters)
            if len(own) == 1 and stored[0].kind == "F32" and "gate_inp" in stored[0].name:
                self.trained.append(FloatTensor(stored[0], own[0], 0.0, self._model.module, self.device, is_norm=False))
        return values

    def _add_norms(self, index: int | None, parameters: Mapping[str, Tensor]) -> None:
        for norm in self._file.norms(index, parameters):
            stored = self._file.rounded[norm.name]
            self.trained.append(FloatTensor.of_norm(stored, norm, self._model.module, self.device))

    def _unpacked(self, stored: StoredTensor, view: Matrix) -> QuantizedTensor:
        self._room_bytes -= QuantizedTensor.held_bytes(stored)
        return QuantizedTensor(stored, view, self.device if self._room_bytes >= 0 else None, self._scratch)

    def _install(self, values: Mapping[str, Tensor]) -> None:
        """Give the model these parameters for good. One that is tied gets the same under each of its names."""
        module = self._model.module
        new = {id(module.get_parameter(name)): nn.Parameter(own, requires_grad=False) for name, own in values.items()}
        for owner in module.modules():
            for name, parameter in list(owner.named_parameters(recurse=False)):
                setattr(owner, name, new.get(id(parameter), parameter))
        placeholders = [*self._quantized, *self._tables.looked_up]
        self._addresses = hooks.matrices({name: module.get_parameter(name) for name in placeholders})
        for tensor in self.trained:
            tensor.apply()


def _placeholder(parameter: Tensor) -> Tensor:
    """Return NaNs of this shape, so that any use of them but a known product shows in the output."""
    return parameter.new_full((*parameter.shape[:-2], 1, 1), torch.nan).expand_as(parameter)


class _Products(TorchFunctionMode):
    """This mode computes each product with a placeholder from the weights that it stands for."""

    def __init__(
        self,
        addresses: Mapping[tuple[int, int], tuple[str, int]],
        quantized: Mapping[str, Sequence[QuantizedTensor]],
        tables: _Tables,
    ) -> None:
        super().__init__()
        self._addresses, self._quantized, self._tables = addresses, quantized, tables

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = hooks.product(func, args, self._addresses)
        if not found:
            return func(*args, **(kwargs or {}))
        name, matrix, inputs = found
        if func is functional.embedding:
            return self._tables.looked_up[name][inputs].float()
        if name in self._quantized:
            outputs = _joined(self._quantized[name], matrix, inputs)
        else:
            head = self._tables.multiplied[name]
            outputs = functional.linear(inputs.to(head.dtype), head).float()
        others = [own for place, own in enumerate(args) if place not in hooks.PRODUCTS[func]]
        return sum((bias for bias in [*others, (kwargs or {}).get("bias")] if bias is not None), outputs)


def _joined(parts: Sequence[QuantizedTensor], matrix: int, inputs: Tensor) -> Tensor:
    """Multiply with the tensors that a converter cut a parameter into, and undo its changes of order."""
    if len(parts) == 1 and isinstance(parts[0].view.rows, slice):
        return parts[0].product(inputs, matrix)
    outputs = inputs.new_empty(*inputs.shape[:-1], sum(part.stored.rows for part in parts))
    for part in parts:
        outputs[..., part.view.rows] = part.product(inputs, matrix)
    return outputs
