"""A matrix is a view of a parameter of a transformers model. The linear layers and the embeddings each have one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from quantmill.errors import QuantmillError, suggestion
from quantmill.model.patterns import matches
from quantmill.model.shapes import Shape
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel

_ROUTERS = ("gate", "router", "shared_expert_gate")


@dataclass(frozen=True)
class Matrix:
    """This locates the weights of a linear layer, or those of all its experts, in a parameter of the model."""

    name: str  # In a tuned file this is the GGUF tensor's name, and otherwise the parameter's.
    parameter: str
    shape: Shape
    fused: bool  # The parameter holds one matrix for each expert.
    transposed: bool
    # These give the parameter's row and column for each of the matrix's, where a converter split or reordered them.
    rows: Tensor | slice = field(default_factory=lambda: slice(None), compare=False)
    columns: Tensor | slice = field(default_factory=lambda: slice(None), compare=False)
    # A file can hold tied embeddings twice, and then each copy has only one of these uses.
    is_multiplied: bool = True
    is_looked_up: bool = True

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def view(self, parameters: Mapping[str, Tensor]) -> Tensor:
        """Return a view of the whole parameter as [matrices, rows, columns]."""
        matrices = parameters[self.parameter] if self.fused else parameters[self.parameter][None]
        return matrices.mT if self.transposed else matrices

    def weights(self, parameters: Mapping[str, Tensor]) -> Tensor:
        return self.view(parameters)[:, self.rows][:, :, self.columns]

    def assign(self, parameters: Mapping[str, Tensor], index: int, rows: slice, values: Tensor) -> None:
        """Set some rows of one of the matrices."""
        view = self.view(parameters)[index]
        ordered = values if isinstance(self.columns, slice) else values[:, self.columns.argsort()]
        view[torch.arange(len(view), device=view.device)[self.rows][rows]] = ordered


def describe(model: StreamedModel, name: str) -> Matrix:
    shape, module = tuple(model.module.get_parameter(name).shape), model.module.get_submodule(name.rpartition(".")[0])
    transposed = len(shape) == 3 and bool(getattr(module, "is_transposed", False))
    count, rows, columns = (1, *shape)[-3:]
    return Matrix(
        name, name, (count, columns, rows) if transposed else (count, rows, columns), len(shape) == 3, transposed
    )


def upright(model: StreamedModel, matrix: Matrix) -> Matrix:
    """Return the matrix with its inputs as its columns. Llama 4's experts are transposed, and do not say so."""
    if type(model.module.get_submodule(matrix.parameter.rpartition(".")[0])).__name__ != "Llama4TextExperts":
        return matrix
    count, columns, rows = matrix.shape
    return replace(matrix, shape=(count, rows, columns), transposed=True)


def embeddings(model: StreamedModel) -> Matrix:
    table = model.module.get_input_embeddings().weight
    return describe(model, next(name for name, parameter in model.module.named_parameters() if parameter is table))


def linear_layers(model: StreamedModel, *, head: bool = True) -> list[Matrix]:
    """Return the language model's linear layers and experts, without routers or a head that is tied."""
    is_tied = model.module.config.get_text_config().tie_word_embeddings
    wanted_head = model.module.get_output_embeddings() if head and not is_tied else None
    found = []
    for part in [*model.decoder_blocks, OUTSIDE_BLOCKS]:
        for name, parameter in model.parameters(part).items():
            path = name.rpartition(".")[0]
            module = model.module.get_submodule(path)
            is_linear = isinstance(module, nn.Linear) and parameter.dim() == 2 and model.is_stored_whole(name)
            is_experts = parameter.dim() == 3 and "experts" in path and "bias" not in name
            is_wanted = set(path.split(".")[-2:]).isdisjoint(_ROUTERS) if part else module is wanted_head
            if is_wanted and (is_linear or is_experts):
                found.append(describe(model, name))
    return found


def find(model: StreamedModel, keep: Sequence[str]) -> list[Matrix]:
    """Return the linear layers that no pattern of `keep` matches."""
    found = linear_layers(model, head="lm_head" not in keep)
    names = [name for name, _ in model.module.named_parameters(remove_duplicate=False)]
    for pattern in keep:
        if pattern != "lm_head" and not any(matches(pattern, name) for name in names):
            words = dict.fromkeys(matrix.layer.rpartition(".")[2] for matrix in found)
            raise QuantmillError(f'keep: "{pattern}" matches no layer; {suggestion(pattern, words)}')
    found = [matrix for matrix in found if not any(matches(pattern, matrix.name) for pattern in keep)]
    if not found:
        raise QuantmillError("no linear layer is left to quantize; keep fewer, or use a GGUF method for this model")
    return found
