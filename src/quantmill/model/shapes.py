"""This module gives the shapes of a model's matrices, block by block, from which memory is estimated without torch."""

import math
from pathlib import Path
from typing import NamedTuple

from quantmill.errors import QuantmillError
from quantmill.fit import architectures
from quantmill.model import folder
from quantmill.model.stored import HEAD
from quantmill.records.outline import Outline, Tensor

Shape = tuple[int, int, int]  # These are the numbers of matrices (one for each expert), rows and columns.

MOST_COPIED = 6 * 10**9  # The experts of a larger block get no copy in bfloat16, which a GPU would have no room for.
PAGED_GROWTH = 4  # Each batch fetches all paged experts, so one without gradients is this many times as large.
_MOST_EXPERT_ELEMENTS = 2**28  # The Hessians of one tensor's experts may have this many entries in all.


class PartShapes(NamedTuple):
    """This describes one block, or the embeddings and the head."""

    parameters: int
    matrices: dict[str, Shape]

    @property
    def experts(self) -> int:
        """Count the weights of the routed experts."""
        return sum(math.prod(shape) for name, shape in self.matrices.items() if "_exps" in name or ".experts." in name)

    @property
    def uncopied(self) -> int:
        """Count the weights that are multiplied in float32 on any device, and so have no copy in bfloat16."""
        return self.experts if self.parameters > MOST_COPIED else 0

    @property
    def held_bytes(self) -> int:
        return 6 * self.parameters - 2 * self.uncopied

    @property
    def resident_bytes(self) -> int:
        """Return what the part holds on the device while its experts are paged, with the one that is fetched."""
        fetched = max((2 * rows * columns for count, rows, columns in self.matrices.values() if count > 1), default=0)
        return 6 * (self.parameters - self.experts + fetched)


class ModelShapes(NamedTuple):
    outer: PartShapes  # Its only matrix is the head, unless that is tied to the embeddings.
    blocks: list[PartShapes]
    vocabulary: int
    active_experts: int
    heads: int
    eager: bool = False  # transformers has only eager attention for the model on a CPU.
    guessed: bool = False
    pageable: bool = True  # Its experts, if it has any, run one after another.

    @property
    def paged_bytes(self) -> int:
        """Return what the host holds while the largest block's experts are paged, or 0 if none can be."""
        return 2 * max(block.experts for block in self.blocks) if self.pageable else 0


def has_room(outer: int, block: int, free_bytes: float) -> bool:
    """Say whether a GPU holds these many weights outside the blocks, beside a block and any copy of it."""
    return 4 * outer + block * (4 if block > MOST_COPIED else 8) < 0.7 * free_bytes


def pools_experts(name: str, shape: Shape) -> bool:
    """Say whether experts share one Hessian, as many wide ones do that all read the block's hidden states."""
    return "down" not in name and shape[0] * shape[2] ** 2 > _MOST_EXPERT_ELEMENTS


def from_outline(outline: Outline) -> ModelShapes:
    """Return the shapes of what transformers runs, which leaves out the multi-token prediction layers."""
    layers: dict[int | None, list[Tensor]] = {}
    for tensor in outline.tensors:
        layers.setdefault(tensor.layer, []).append(tensor)

    def part(tensors: list[Tensor]) -> PartShapes:
        own = {t.name: [*t.shape, 1] for t in tensors if t.is_matrix and (t.layer is not None or t.name == HEAD)}
        return PartShapes(sum(t.elements for t in tensors), {name: (s[2], s[1], s[0]) for name, s in own.items()})

    blocks = [part(layers.get(index, [])) for index in range(outline.loaded_layers)]
    heads = max(outline.number("attention.head_count", index) for index in range(len(blocks) or 1))
    active = outline.number("expert_used_count", default=1)
    eager = any("attn_sinks" in tensor.name for tensor in layers.get(0, []))
    outer, pageable = part(layers.get(None, [])), outline.architecture != "llama4"
    return ModelShapes(outer, blocks, outline.vocabulary, active, heads, eager, outline.guessed, pageable)


def from_config(path: Path) -> ModelShapes | None:
    """Return the shapes that a config.json describes, or None if quantmill does not know its architecture."""
    try:
        outline = architectures.outline(folder.text_config(folder.read_json(path)))
    except QuantmillError:
        return None
    return None if outline.guessed else from_outline(outline)


def from_count(parameters: int) -> ModelShapes:
    """Guess that a model of which only the size is known has 32 blocks, each of 14 square matrices."""
    width = math.isqrt(parameters // (32 * 14)) or 1
    block = PartShapes(parameters // 32, {f"blk.0.{number}": (1, width, width) for number in range(14)})
    return ModelShapes(PartShapes(parameters // 8, {}), [block] * 32, 150_000, 1, 32, guessed=True)
