"""`tuned` with `format: mlx` gives each matrix its own bits and group size, and rounds it as GPTQ does."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from quantmill.config.expansion import Scheme, Variant
from quantmill.config.methods import MLX, Combination
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import VariantEntry
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy
from quantmill.formats import mlx_families
from quantmill.formats.mlx_families import LEAST_BPW, MOST_BPW
from quantmill.jobs.job_kind import retired
from quantmill.methods.gptq import Gptq
from quantmill.methods.safetensors.method import scheme_of
from quantmill.model import folder, walkable
from quantmill.records.lock import ModelPin
from quantmill.records.mlx import MlxSensitivityResult

if TYPE_CHECKING:
    import torch

    from quantmill.jobs.sizes import SizedModel
    from quantmill.methods.safetensors.writers import FolderWriter
    from quantmill.model.matrices import Matrix
    from quantmill.quant.uniform import Uniform

BITS = (2, 3, 4, 5, 6, 8)


class TunedMlx(Gptq):
    name, format, for_vllm = "tuned", MLX, False
    targets, target_example = ("bpw", "size"), "bpw: 4.5"
    keys = (*targets, "keep", "fold", "max_memory")
    bits, step, can_keep = (), "mlx", False

    def check_entry(self, entry: VariantEntry) -> None:
        if any(entry.keep.values()):
            raise ValueError("an MLX variant cannot keep a tensor at a GGUF type; give `keep` a list of patterns")
        if entry.bpw and min(entry.bpw) <= LEAST_BPW:
            raise ValueError(f"bpw: MLX's smallest matrices take {LEAST_BPW} bits for each weight; ask for more")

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
        targets = [(f"{bits:g}bpw", {"bpw": bits}) for bits in entry.bpw]
        for word, target in targets + [
            ("".join(size.split()), {"size_bytes": parse_bytes(size)}) for size in entry.size
        ]:
            fields = {"scheme": Scheme.model_validate(common | target), "fold": entry.fold}
            yield Combination(f"{self.name}-{MLX}-{word}", word, fields, calibrated=True)

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        scheme = scheme_of(variant)
        asked_bytes = scheme.size_bytes or int((scheme.bpw or 0) * model.parameters / 8)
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


REGISTERED = (TunedMlx(), retired("mlx_sensitivity", ("model", "corpus"), MlxSensitivityResult))
