"""`tuned` with `format: mlx` gives each matrix its own bits and group size, and rounds it as GPTQ does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from quantmill.config import hardware
from quantmill.config.expansion import Scheme, Target, Variant
from quantmill.config.methods import MLX, Combination
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import FitTarget, VariantEntry
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy, architectures, memory
from quantmill.fit.servers import MLX_LM
from quantmill.fit.setup import Setup
from quantmill.formats import mlx_families
from quantmill.formats.mlx_families import LEAST_BPW, MOST_BPW
from quantmill.jobs.job_kind import retired
from quantmill.methods.gptq import Gptq
from quantmill.methods.safetensors.method import scheme_of
from quantmill.methods.tuned.method import fit_word, matched
from quantmill.model import folder, walkable
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.records.mlx import MlxSensitivityResult
from quantmill.records.outline import Outline
from quantmill.text import size

if TYPE_CHECKING:
    import torch

    from quantmill.jobs.graph import PlannedModel
    from quantmill.jobs.sizes import SizedModel
    from quantmill.methods.safetensors.writers import FolderWriter
    from quantmill.model.matrices import Matrix
    from quantmill.quant.uniform import Uniform

BITS = (2, 3, 4, 5, 6, 8)


class TunedMlx(Gptq):
    name, format, for_vllm = "tuned", MLX, False
    targets, target_example = ("bpw", "size", "fit", "match"), "bpw: 4.5"
    keys = (*targets, "keep", "fold", "max_memory")
    bits, step, can_keep = (), "mlx", False

    def check_entry(self, entry: VariantEntry) -> None:
        if any(entry.keep.values()):
            raise ValueError("an MLX variant cannot keep a tensor at a GGUF type; give `keep` a list of patterns")
        if entry.bpw and min(entry.bpw) <= LEAST_BPW:
            raise ValueError(f"bpw: MLX's smallest matrices take {LEAST_BPW} bits for each weight; ask for more")
        if any(fit.ram for fit in entry.fit):
            raise ValueError('fit.ram: a Mac has one memory; remove the key, and name its size as in "M4 Max 64GB"')

    def check_model(self, variant: Variant, pin: ModelPin) -> None:
        if pin.is_gguf:
            raise QuantmillError("an MLX variant is made from a model's safetensors; name those in place of the GGUF")
        mlx_families.family(folder.read_json(folder.locate(pin, ["config.json"]) / "config.json"))
        walkable.check(pin, "use `method: stock`, whose GGUF a Mac runs too")
        if (hidden := pin.shape.hidden_size or 0) % min(mlx_families.GROUPS):
            raise QuantmillError(f"a hidden size of {hidden} does not divide into MLX's groups of 32; use a GGUF")

    def caution(self, variant: Variant, pin: ModelPin) -> str | None:
        from quantmill.runtimes import mlx_runner

        return None if mlx_runner.installed_version() else f"it will not be checked, as {mlx_runner.NOT_INSTALLED}"

    def expand(self, entry: VariantEntry) -> Iterator[Combination]:
        common = {"method": self.name, "format": MLX, "keep": list(entry.keep), "fold": entry.fold}
        targets: list[tuple[str, Mapping[str, float], Target | None]] = [
            *((f"{bits:g}bpw", {"bpw": bits}, None) for bits in entry.bpw),
            *(("".join(most.split()), {"size_bytes": parse_bytes(most)}, None) for most in entry.size),
            *((fit_word(fit), {}, Target(fit=fit)) for fit in entry.fit),
            *((word, {}, target) for word, target in map(matched, entry.match)),
        ]
        for word, budget, target in targets:
            fields = {"scheme": Scheme.model_validate({**common, **budget}), "fold": entry.fold, "target": target}
            yield Combination(f"{self.name}-{MLX}-{word}", word, fields, calibrated=True)

    def add_jobs(self, model: "PlannedModel", variant: Variant) -> dict[str, Link]:
        """Turn a `fit` or a `match` into a size. That needs no weights, so a Mac too small is refused at once."""
        if target := variant.target:
            try:
                size_bytes = _fitting_bytes(model, variant, target) if target.fit else _matched_bytes(model, target)
            except QuantmillError as error:
                key = "fit" if target.fit else "match"
                raise QuantmillError(f"{variant.key}.{key}, for {model.name}: {error}") from error
            scheme = scheme_of(variant).model_copy(update={"size_bytes": size_bytes})
            variant = variant.model_copy(update={"scheme": scheme})
        return super().add_jobs(model, variant)

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        scheme = scheme_of(variant)
        asked_bytes = scheme.size_bytes or int((scheme.bpw or 0) * model.parameters / 8)
        if variant.target and variant.target.fit:
            asked_bytes = (
                room(model.outline, variant.target.fit, model.devices) if model.outline else 2 * model.parameters
            )
        elif variant.target and variant.target.row:
            asked_bytes = model.downloads[variant.target.row].weight_bytes
        return asked_bytes if scheme.keep else min(asked_bytes, int(MOST_BPW * model.parameters / 8))

    def smallest_bytes(self, model: "SizedModel", variant: Variant) -> int:
        return anatomy.mlx_sizes(model.outline, LEAST_BPW).file_bytes if model.outline else 0

    def group_size(self, scheme: Scheme, shapes: Iterable[tuple[int, int]]) -> None:
        """Each matrix has its own."""

    def grids(self, scheme: Scheme, matrix: "Matrix", group: int | None, dtype: "torch.dtype") -> dict[str, "Uniform"]:
        from quantmill.methods.mlx.writer import stored_type
        from quantmill.quant.affine import Affine

        groups = [size for size in mlx_families.GROUPS if matrix.shape[2] % size == 0]
        grids = (Affine(bits, size, stored_type(dtype)) for bits in BITS for size in groups)
        return {grid.name: grid for grid in grids}

    def precision_group(self, matrix: "Matrix", first_reader: str) -> str:
        return matrix.name

    def writer(self) -> type["FolderWriter"]:
        from quantmill.methods.mlx.writer import MlxWriter

        return MlxWriter


def _matched_bytes(model: "PlannedModel", target: Target) -> int:
    source = next((other.source for other in model.variants if other.name == target.row), None)
    if not source:
        raise QuantmillError("an MLX variant matches only an `existing` row; name one, or give a `size` or `bpw`")
    return sum(file.bytes for file in model.plan.pins.existing[source].files.values())


def _fitting_bytes(model: "PlannedModel", variant: Variant, target: Target) -> int:
    assert target.fit
    config = folder.read_json(folder.locate(model.pin, ["config.json"]) / "config.json")
    outline = architectures.outline(folder.text_config(config))
    room_bytes = room(outline, target.fit, hardware.table(model.plan.config.devices))
    if room_bytes <= (0 if variant.pruning else anatomy.mlx_sizes(outline, LEAST_BPW).file_bytes):
        raise QuantmillError(
            f"{target.label} is {size(max(room_bytes, 0))}, which is too little for even {LEAST_BPW} bits a weight; "
            "choose fewer tokens or a Mac with more memory"
        )
    return room_bytes


def room(outline: Outline, fit: FitTarget, table: Sequence[hardware.Device]) -> int:
    """Return the size of the largest folder that mlx-lm surely runs on a Mac with this context."""
    model = anatomy.anatomy(outline)
    setup = replace(Setup.of(fit, hardware.resolve(fit.gpu, table)), engine=MLX_LM).within(model)
    setup.check(model)
    return memory.room_for_weights(model, setup, anatomy.mlx_sizes(outline, MOST_BPW))


REGISTERED = (TunedMlx(), retired("mlx_sensitivity", ("model", "corpus"), MlxSensitivityResult))
