"""The weight matrices of a transformers model that a safetensors variant quantizes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from quantmill.errors import QuantmillError, suggestion
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel

_ROUTERS = ("gate", "router", "shared_expert_gate")


@dataclass(frozen=True)
class Matrix:
    """The weights of a linear layer, or those of all its experts."""

    name: str  # of the parameter
    part: str
    shape: tuple[int, int, int]  # matrices, rows and columns
    fused: bool
    transposed: bool

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def view(self, parameters: Mapping[str, Tensor]) -> Tensor:
        parameter = parameters[self.name]
        return (parameter.mT if self.transposed else parameter) if self.fused else parameter[None]


def describe(model: StreamedModel, part: str, name: str) -> Matrix:
    shape, module = tuple(model.module.get_parameter(name).shape), model.module.get_submodule(name.rpartition(".")[0])
    transposed = len(shape) == 3 and bool(getattr(module, "is_transposed", False))
    count, rows, columns = (1, *shape)[-3:]
    return Matrix(
        name, part, (count, columns, rows) if transposed else (count, rows, columns), len(shape) == 3, transposed
    )


def find(model: StreamedModel, keep: Sequence[str]) -> list[Matrix]:
    """Routers, embeddings, a head that is tied to them and whatever is not the language model's are always kept."""
    head, found = model.module.get_output_embeddings(), []
    tied = model.module.config.get_text_config().tie_word_embeddings
    for part in [*model.decoder_blocks, OUTSIDE_BLOCKS]:
        for name, parameter in model.parameters(part).items():
            path = name.rpartition(".")[0]
            module = model.module.get_submodule(path)
            linear = isinstance(module, nn.Linear) and parameter.dim() == 2 and model.is_stored_whole(name)
            wanted = not set(path.split(".")[-2:]) & set(_ROUTERS) if part else module is head and not tied
            if wanted and (linear or (parameter.dim() == 3 and "experts" in path and "bias" not in name)):
                found.append(describe(model, part, name))
    names = [name for name, _ in model.module.named_parameters(remove_duplicate=False)]
    for pattern in keep:
        if pattern != "lm_head" and not _matching(pattern, names):
            words = dict.fromkeys(matrix.layer.rpartition(".")[2] for matrix in found)
            raise QuantmillError(f'keep: "{pattern}" matches no layer; {suggestion(pattern, words)}')
    kept = {name for pattern in keep for name in _matching(pattern, names)}
    found = [matrix for matrix in found if matrix.name not in kept and (matrix.part or "lm_head" not in keep)]
    if not found:
        raise QuantmillError("no linear layer is left to quantize; keep fewer, or use a GGUF method for this model")
    return found


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    """A pattern matches whole parts of a name, so `layers.1` is not `layers.10`."""
    return [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
