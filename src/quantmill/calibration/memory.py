"""The batches of a walk are sized to a memory limit. Plans make the same estimates, so they need no torch."""

import ctypes
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from quantmill.errors import QuantmillError
from quantmill.jobs.costs import Workload, as_limit
from quantmill.model import shapes
from quantmill.model.shapes import ModelShapes, PartShapes, Shape, pools_experts
from quantmill.system import devices

if TYPE_CHECKING:
    from quantmill.model.matrices import Matrix
    from quantmill.model.streamed import StreamedModel

LOGIT_TOKENS = 128  # The head's gradients are computed for this many tokens at a time.
SLAB_ELEMENTS = 2**25  # A taller matrix is rounded in slabs of rows, unless its rows make up for each other.

_MOST_FIRST_TOKENS = 8192
_GATE_OR_UP = re.compile(r"\.(ffn_gate|ffn_up|gate_proj|up_proj|gate_up_proj|input_linear)")
_BATCH_TOKENS = {"cpu": 1024, "gpu": 4096}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_REUSED_BYTES = 2**27  # A larger tensor goes back to the system as soon as it is freed.
_BASE_BYTES = 10**9  # The libraries take this much, with the work that does not depend on the model's shape.


class Footprint(NamedTuple):
    """This estimates a walk's memory. The plan, the job's request and the job's own check all go by it."""

    fixed_bytes: int  # The largest stage that holds no batch, such as that of the head, takes this much.
    block_bytes: int  # The largest block takes this much before any token enters it.
    token_bytes: int
    length: int  # A window has this many tokens.
    host_bytes: int = 0  # Paged experts take this much more, which is on the host whatever the device.
    paged: "Footprint | None" = None  # If the walk can page its experts, it then has this footprint.

    def peak_bytes(self, windows: int) -> int:
        device_bytes = max(self.fixed_bytes, self.block_bytes + windows * self.length * self.token_bytes)
        return _BASE_BYTES + device_bytes + self.host_bytes

    def arrange(self, room_bytes: int, limit_bytes: int | None, *, gpu: bool) -> "Arrangement":
        """Return the fastest way to run within `max_memory` on a device with this room, or else the smallest."""
        most_tokens = _BATCH_TOKENS["gpu" if gpu else "cpu"]
        ways = [
            Arrangement(windows, own.peak_bytes(windows), own.host_bytes)
            for own in filter(None, (self, self.paged))
            for windows in range(max(1, most_tokens // self.length), 0, -1)
        ]
        allowed = [way for way in ways if not limit_bytes or way.peak_bytes <= limit_bytes]
        fitting = (way for way in allowed if (way.device_bytes if gpu else way.peak_bytes) <= room_bytes)
        return next(fitting, min(reversed(ways), key=lambda way: way.peak_bytes))

    def planned(self, work: Workload) -> "Arrangement":
        """Return how the job will run. It is above the job's limit only if even one window at a time is too much."""
        found = self.arrange(work.room_bytes, work.limit_bytes, gpu=work.gpu)
        return found._replace(peak_bytes=work.bounded(found.peak_bytes))

    def planned_bytes(self, work: Workload) -> int:
        return self.planned(work).peak_bytes

    def fit(self, model: "StreamedModel", limit_bytes: int | None) -> int:
        """Return the windows of a batch, and have the model page its experts or move to the CPU if it must."""
        from quantmill.quant import precision

        gpu = model.device != "cpu"
        room_bytes = precision.free_bytes(model.device) if gpu else devices.ram_bytes()
        found = self.arrange(room_bytes, limit_bytes, gpu=gpu)
        if limit_bytes and found.peak_bytes > limit_bytes:
            raise QuantmillError(
                f"max_memory: one block of this model needs about {as_limit(found.peak_bytes)}, with windows of "
                f"{self.length} tokens; allow that much"
            )
        if gpu and found.device_bytes > room_bytes:
            sizes = f"needs about {as_limit(found.device_bytes)} and the GPU has {as_limit(room_bytes)} free"
            print(f"warning: a block {sizes}, so it runs on the CPU", file=sys.stderr)
            model.move_to("cpu")
            return self.fit(model, limit_bytes)
        model.paged = bool(found.host_bytes)
        return found.windows


class Arrangement(NamedTuple):
    windows: int  # A batch has this many.
    peak_bytes: int
    host_bytes: int  # This part of the peak is experts that are paged.

    @property
    def device_bytes(self) -> int:
        return self.peak_bytes - self.host_bytes


def token_bytes(model: ModelShapes, length: int, *, eager: bool) -> int:
    """Estimate the activations of one token in the widest block. Eager attention keeps the score of every pair."""
    widths = (
        sum(min(model.active_experts, count) * (rows + columns) for count, rows, columns in block.matrices.values())
        for block in model.blocks
    )
    return 12 * max(widths) + (16 * length * model.heads if eager else 0)


def first_tokens(tokens: int, padded_length: int = 1) -> int:
    """Return how many first tokens are calibrated beside this many of text, if each costs as `padded_length` do."""
    return min(_MOST_FIRST_TOKENS, tokens // max(4, padded_length))


def compensates_rows(name: str, rows: int, tokens: int) -> bool:
    """Say whether a block's matrix gets a Hessian of its outputs. A gate's or up projection's is near diagonal."""
    return not _GATE_OR_UP.search(name) and 64 <= rows <= tokens // 2


def hessian_entries(matrices: Mapping[str, Shape], held_out_tokens: int) -> int:
    """Count the entries of the Hessians of one block's inputs and outputs."""
    inputs = {}
    for name, (count, rows, columns) in matrices.items():
        role = tuple(part in name for part in (".ffn", "_down", "_out"))  # Tensors with one role share an input.
        inputs[count, columns, role] = (1 if pools_experts(name, (count, rows, columns)) else count) * columns**2
    outputs = (rows**2 for name, (_, rows, _) in matrices.items() if compensates_rows(name, rows, held_out_tokens))
    return sum(inputs.values()) + sum(outputs)


def calibration_footprint(model: ModelShapes, held_out_tokens: int, length: int) -> Footprint:
    """Count weights in float32 and bfloat16, two sets of moments and a factor, sketches, and copies of one Hessian."""

    def passing_bytes(block: PartShapes) -> int:
        """While tokens pass, a block has its sums and no factor."""
        return 3 * hessian_entries(block.matrices, held_out_tokens) + 5 * _sketch_entries(block)

    def finishing_bytes(block: PartShapes) -> int:
        widest = max((columns for _, _, columns in block.matrices.values()), default=0)
        return 6 * hessian_entries(block.matrices, held_out_tokens) + 8 * _sketch_entries(block) + 12 * widest**2

    whole = forward_footprint(model, length)
    logit_bytes = 24 * LOGIT_TOKENS * model.vocabulary
    paged = whole.paged and whole.paged._replace(
        fixed_bytes=max(whole.paged.fixed_bytes + logit_bytes, *map(finishing_bytes, model.blocks)),
        block_bytes=max(block.resident_bytes + passing_bytes(block) for block in model.blocks),
    )
    block_bytes = max(block.held_bytes + finishing_bytes(block) for block in model.blocks)
    return whole._replace(fixed_bytes=whole.fixed_bytes + logit_bytes, block_bytes=block_bytes, paged=paged)


def _sketch_entries(block: PartShapes) -> int:
    return sum(max(4096, 128 * count) * columns for count, _, columns in block.matrices.values())


def forward_footprint(model: ModelShapes, length: int) -> Footprint:
    """Estimate a walk that only runs the blocks."""

    def footprint(block_bytes: int) -> Footprint:
        each_bytes = token_bytes(model, length, eager=model.eager)
        return Footprint(model.outer.held_bytes + block_bytes, block_bytes, each_bytes, length)

    paged = footprint(max(block.resident_bytes for block in model.blocks))._replace(host_bytes=model.paged_bytes)
    whole = footprint(max(block.held_bytes for block in model.blocks))
    return whole._replace(paged=paged) if model.paged_bytes else whole


def forward_windows(model: ModelShapes, windows: int, *, paged: bool) -> int:
    """Return the windows of a batch that needs no gradients, where one that does has this many.

    Without a graph a token takes far less room, except for the scores of eager attention.
    """
    return shapes.PAGED_GROWTH * windows if paged and not model.eager else windows


def shapes_of(model: "StreamedModel", matrices: Sequence[Mapping[str, Shape]]) -> ModelShapes:
    """Return the shapes that the plan read from config.json, so that the job comes to the plan's figure.

    For an architecture that plans do not know, `matrices` gives those outside the blocks and then those of each block.
    """
    config = model.module.config.get_text_config()
    found = shapes.from_config(model.checkpoint.folder / "config.json")
    if not found:
        parts = zip(["", *model.decoder_blocks], matrices, strict=True)
        outer, *inner = (PartShapes(model.size_bytes(part) // 4, dict(own)) for part, own in parts)
        active, heads = getattr(config, "num_experts_per_tok", None) or 8, getattr(config, "num_attention_heads", 0)
        found = ModelShapes(outer, inner, config.vocab_size, active, heads)
    return found._replace(eager=config._attn_implementation == "eager")


def shapes_for(model: "StreamedModel", matrices: Sequence["Matrix"]) -> ModelShapes:
    """Return what `shapes_of` does, for matrices that are whole parameters."""
    parts = map(model.parameters, ["", *model.decoder_blocks])
    return shapes_of(model, [{m.name: m.shape for m in matrices if m.parameter in part} for part in parts])


def reuse() -> None:
    """Have glibc keep freed tensors for the next batch. Getting new pages each time takes a quarter of a CPU's pass."""
    configure = getattr(ctypes.CDLL(None), "mallopt", None)
    if configure and configure(_M_MMAP_THRESHOLD, _REUSED_BYTES):
        configure(_M_TRIM_THRESHOLD, 4 * _REUSED_BYTES)


def release() -> None:
    """Return freed memory to the system, because glibc would keep it and its holes would add up over the blocks."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
