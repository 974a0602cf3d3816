"""The methods that write a folder share this class. Each says which grids it offers, and how it rounds onto them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantmill.config.expansion import Scheme, Variant
from quantmill.config.methods import SAFETENSORS, Combination, known_methods
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import VariantEntry
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy, groups, vllm
from quantmill.jobs.graph import PlannedModel
from quantmill.jobs.method import Method
from quantmill.jobs.sizes import SizedModel
from quantmill.methods.safetensors.refusals import BIASED_EXPERTS, NO_OWN_CACHE
from quantmill.methods.statistics import add_calibration, add_rounding_shares
from quantmill.model import folder, patterns, shapes, walkable
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.schema import fingerprint

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from quantmill.calibration.rounding import RoundedMatrices, Unrounded
    from quantmill.methods.safetensors.writers import FolderWriter
    from quantmill.model.matrices import Matrix
    from quantmill.quant.uniform import Uniform


_BUDGET_KEYS = ("bpw", "size_bytes", "kld", "cache_scales", "fold")  # The predicted losses do not depend on these.
GROUPED_KEYS = ("group_size", "keep", "max_memory")


class SafetensorsMethod(Method):
    """By default a method rounds to the nearest integer level, and writes a compressed-tensors checkpoint.

    A subclass overrides what it does otherwise, and imports torch only inside those methods.
    """

    format, for_vllm = SAFETENSORS, True
    defaults: Mapping[str, Any] = {}  # These replace the defaults of `Scheme`.
    calibrated = False
    needs_hessians = False  # `round` then gets the factors of whole Hessians, and not only their diagonals.
    step = "checkpoint"  # This kind of job writes the folder.
    can_keep = True  # A budget may then leave some layers unquantized.
    type_label = "INT"  # With the number of bits, this names the type of a quantized tensor.
    largest_auto_group = 128
    takes_biased_experts = False
    smooths = False  # A fold then shares each column's unevenness between inputs and weights, as in SmoothQuant.

    def grid(self, scheme: Scheme, matrix: "Matrix", bits: int, group: int | None, dtype: "torch.dtype") -> "Uniform":
        """Return a matrix's number format. That of experts is symmetric, as transformers reads no zeros for them."""
        from quantmill.quant.uniform import Uniform

        return Uniform(
            bits, group, dtype, scheme.symmetric or matrix.fused, scheme.range, scheme.granularity == "tensor"
        )

    def grids(self, scheme: Scheme, matrix: "Matrix", group: int | None, dtype: "torch.dtype") -> dict[str, "Uniform"]:
        """Return the grids that a matrix can have, by the names of their types. A budget chooses among several."""
        return {self.kind(scheme, bits): self.grid(scheme, matrix, bits, group, dtype) for bits in self.widths(scheme)}

    def precision_group(self, matrix: "Matrix", first_reader: str) -> str:
        """Name the matrices that must have one type with this one. vLLM joins those with one input, and all experts."""
        return "experts" if matrix.fused else first_reader

    def round(self, scheme: Scheme, given: "Unrounded") -> "RoundedMatrices":
        """Round one matrix, or those of some experts, onto its grid."""
        from quantmill.calibration import rounding

        return rounding.nearest(given.weights, given.grid)

    def kind(self, scheme: Scheme, bits: int) -> str:
        """Name the type of a tensor that is quantized to this many bits."""
        return f"{self.type_label}{bits}"

    def widths(self, scheme: Scheme) -> Sequence[int]:
        """Return the numbers of bits that the variant's quantized tensors can have."""
        return [scheme.bits]

    def group_size(self, scheme: Scheme, shapes: Iterable[tuple[int, int]]) -> int | None:
        """Return how many columns share a scale in matrices of these rows and columns, if not all do."""
        return groups.group_size(scheme, shapes, self.largest_auto_group)

    def rounds_inputs(self, scheme: Scheme, grid: "Uniform") -> bool:
        """Say whether the inputs of a layer with this grid are quantized as the model runs."""
        return scheme.activations

    def folds(self, scheme: Scheme) -> bool:
        """Say whether `fold_scales` are folded into each block before it is rounded."""
        return bool(scheme.fold)

    def fold_scales(self, weights: Sequence["Tensor"], importance: "Tensor | None", group: int) -> "Tensor":
        """Return the scales [sets, columns] for matrices [sets, rows, columns] that read one input."""
        from quantmill.quant import balance

        if importance is None:
            return weights[0].new_ones(weights[0].shape[::2])
        if self.smooths:
            return balance.smoothing(weights, importance)
        return balance.column_scales(weights, importance, group=group)

    def writer(self) -> type["FolderWriter"]:
        from quantmill.methods.safetensors.compressed_writer import CompressedWriter

        return CompressedWriter

    def needs_calibration(self, scheme: Scheme) -> bool:
        return self.calibrated

    def weight_bits(self, scheme: Scheme) -> float:
        """Return the bits that a quantized weight takes, with its share of the scales."""
        if scheme.granularity != "group":
            return scheme.bits
        zero_bits = 0 if scheme.symmetric else scheme.bits
        return scheme.bits + (16 + zero_bits) / (scheme.group_size or 128)

    def check_entry(self, entry: VariantEntry) -> None:
        if any(entry.keep.values()):
            raise ValueError(f"{self.name} cannot keep a tensor at another type; give `keep` a list of patterns")

    def check_model(self, variant: Variant, pin: ModelPin) -> None:
        """Check the group size. The job checks what a config.json cannot settle, such as what `keep` leaves."""
        scheme = scheme_of(variant)
        is_set = scheme.group_size or scheme.granularity == "block" or "fp4" in (scheme.types or scheme.method)
        if is_set and set(scheme.keep) <= {"lm_head"} and not pin.is_gguf:
            self.group_size(scheme, _block_matrices(shapes.from_config(_config_of(pin))))
        if scheme.cache_scales and not pin.is_gguf:
            settings = folder.text_config(folder.read_json(_config_of(pin)))
            if settings.get("kv_lora_rank") or settings.get("num_kv_shared_layers"):
                raise QuantmillError(NO_OWN_CACHE)
        if variant.calibration:
            walkable.check(pin)
        if (
            pin.shape.architecture == "GptOssForCausalLM"
            and set(scheme.keep) <= {"lm_head"}
            and not self.takes_biased_experts
        ):
            raise QuantmillError(BIASED_EXPERTS)

    def caution(self, variant: Variant, pin: ModelPin) -> str | None:
        with suppress(QuantmillError):  # The plan says by itself that it cannot get a config.
            if self.for_vllm and not pin.is_gguf and (why := self.vllm_refusal(scheme_of(variant), _config_of(pin))):
                return f"vLLM would not load it, as {why}"
        return None

    def vllm_refusal(self, scheme: Scheme, config: Path) -> str | None:
        """Say why vLLM would not load the variant of a model with this config.json, as far as that shows it."""
        known, settings = shapes.from_config(config), folder.text_config(folder.read_json(config))
        matrices, group = _block_matrices(known), scheme.group_size
        with suppress(QuantmillError):  # The layers that no group divides may be kept.
            group = self.group_size(scheme, matrices)
        keep = scheme.keep if known and known.outer.matrices else [*scheme.keep, "lm_head"]
        has_experts = bool(known and any("_exps" in name for block in known.blocks for name in block.matrices))
        if settings.get("model_type") == "gpt_oss":
            return "it reads the experts of gpt-oss only as they were released; serve the source itself"
        types = vllm.expected_types(
            [self.kind(scheme, bits) for bits in self.widths(scheme)],
            len(known.blocks) if known else 2,
            lambda name: any(patterns.matches(pattern, name) for pattern in keep),
            has_experts=has_experts,
        )
        return vllm.refusal(scheme, types, has_experts=False, group_size=group, hidden=settings.get("hidden_size"))

    def expand(self, entry: VariantEntry) -> Iterator[Combination]:
        """Yield every combination, under a name that has each setting that is not the method's default."""
        usual = dict(Scheme(method=self.name, **self.defaults))
        given = {key: value for key, value in entry.given(self).items() if key not in ("keep", "max_memory")}
        lists = {key: value if isinstance(value, list) else [value] for key, value in given.items()}
        for values in itertools.product(*lists.values()):
            chosen = {key: value for key, value in zip(lists, values, strict=True) if value not in ("auto", None)}
            words = [f"{chosen.get('bits', usual['bits'])}bit"] if self.bits else []
            named = (key for key in chosen if key not in ("bits", "fold"))
            unusual = ((key, chosen[key]) for key in named if chosen[key] != usual.get(key))
            words += [
                f"{key}{value}" if key in self.new_keys else _word(key, value, usual["bits"]) for key, value in unusual
            ]
            if "size" in chosen:
                chosen["size_bytes"] = parse_bytes(chosen.pop("size"))
            if "keep" in entry.model_fields_set:
                chosen["keep"] = list(entry.keep)
            scheme = Scheme(**usual | chosen)
            calibrated = self.needs_calibration(scheme) or scheme.cache_scales
            fields = {"scheme": scheme, "fold": self.folds(scheme)}
            yield Combination("-".join([self.name, *words]), "-".join(words), fields, calibrated)

    def add_jobs(self, model: "PlannedModel", variant: Variant) -> dict[str, Link]:
        """Add the jobs. Variants that differ only in their budgets share one prediction of the layers' losses."""
        scheme, weights = scheme_of(variant), model.walkable()
        settings = scheme.model_dump(exclude_defaults=True)
        statistics = {"statistics": add_calibration(model, variant)} if self.needs_calibration(scheme) else {}
        parents = {"weights": weights, **statistics}
        if self.targets:
            common = {key: value for key, value in settings.items() if key not in _BUDGET_KEYS}
            name = f"{variant.calibration}@{fingerprint(common)[:8]}"
            parents["sensitivity"] = model.add("sensitivity", [name], common, **parents)
        if self.needs_hessians and not self.folds(scheme):  # One job must both fold a block and round it.
            parents |= add_rounding_shares(model, "round_layers", variant, settings, parents)
        file = model.add(self.step, [variant.name], settings, **model.calibration(variant), **parents)
        return {"file": file, "reload": model.add("reload", [variant.name], file=file, weights=weights), **statistics}

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        bits = self.weight_bits(scheme_of(variant))
        if model.outline and model.stock:
            return anatomy.checkpoint_sizes(model.outline, bits).file_bytes
        return int(model.parameters * (bits + 1) / 8)


def method_of(scheme: Scheme) -> SafetensorsMethod:
    method = known_methods()[scheme.method][scheme.format]
    assert isinstance(method, SafetensorsMethod)
    return method


def scheme_of(variant: Variant) -> Scheme:
    assert variant.scheme
    return variant.scheme


def _config_of(pin: ModelPin) -> Path:
    return folder.locate(pin, ["config.json"]) / "config.json"


def _block_matrices(known: shapes.ModelShapes | None) -> list[tuple[int, int]]:
    """Return the rows and columns of the blocks' matrices, but for those that only llama.cpp splits by head."""
    matrices = (entry for block in (known.blocks if known else ()) for entry in block.matrices.items())
    return [shape[1:] for name, shape in matrices if not name.endswith(("k_b.weight", "v_b.weight"))]


def _word(key: str, value: Any, bits: int) -> str:
    if key in ("size", "types"):
        return "".join(value.split()).replace("+", "-")
    forms = {"group_size": "g{}", "symmetric": "asym", "bpw": "{:g}bpw", "kld": "kld{:g}", "cache_scales": "kv8"}
    return (forms | {"activations": f"a{bits if value else 16}"}).get(key, "{}").format(value)
