"""This module holds what the safetensors methods share, and their jobs. Each job imports torch only when it runs."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantmill import paths
from quantmill.backends.transformers import measuring_dtype
from quantmill.config.expansion import Scheme, Variant
from quantmill.config.methods import SAFETENSORS, Combination, known_methods
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import VariantEntry
from quantmill.errors import QuantmillError
from quantmill.fit import anatomy, groups, vllm
from quantmill.jobs.costs import Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.jobs.method import Method
from quantmill.methods.safetensors.memory import footprint
from quantmill.model import folder, patterns, shapes, walkable
from quantmill.records.checkpoints import ReloadResult, SensitivityResult
from quantmill.records.jobs import Link
from quantmill.records.lock import ModelPin
from quantmill.records.results import FileResult, WeightsResult

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from quantmill.jobs.graph import PlannedModel
    from quantmill.jobs.sizes import SizedModel
    from quantmill.methods.safetensors.rounding import Rounded, Unrounded
    from quantmill.methods.safetensors.writers import Writer
    from quantmill.model.matrices import Matrix
    from quantmill.quant.uniform import Uniform


GROUPED_KEYS = ("group_size", "keep", "max_memory")
BIASED_EXPERTS = (
    "this model's experts have biases, as gpt-oss's do, and vLLM reads those only as they were released; "
    "serve the source itself, or use sinq, asinq or a GGUF method"
)
NO_OWN_CACHE = "cache_scales: not every attention layer of this model caches keys and values of its own; remove the key"
PROBE_TOKENS = 32  # A job runs this many tokens through its result, to compare with the folder once that is loaded.


class SafetensorsMethod(Method):
    """By default a method rounds to the nearest integer level, and writes a compressed-tensors checkpoint.

    A subclass overrides what it does otherwise, and imports torch only inside those methods.
    """

    format, for_vllm = SAFETENSORS, True
    defaults: Mapping[str, Any] = {}  # These replace the defaults of `Scheme`.
    calibrated = False
    needs_hessians = False  # Calibration then gathers whole Hessians, and not only their diagonals.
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

    def round(self, scheme: Scheme, given: "Unrounded") -> "Rounded":
        """Round one matrix, or those of some experts, onto its grid."""
        from quantmill.methods.safetensors import rounding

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

    def writer(self) -> type["Writer"]:
        from quantmill.methods.safetensors.compressed_writer import CompressedWriter

        return CompressedWriter

    def needs_calibration(self, scheme: Scheme) -> bool:
        return self.calibrated

    def weight_bits(self, scheme: Scheme) -> float:
        """Return the bits that a quantized weight takes, with its share of the scales."""
        scales = (16 + scheme.bits * (not scheme.symmetric)) / (scheme.group_size or 128)
        return scheme.bits + scales * (scheme.granularity == "group")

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
        keep = [*scheme.keep, *["lm_head"] * bool(not known or not known.outer.matrices)]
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
            words = [f"{chosen.get('bits', usual['bits'])}bit"] * bool(self.bits)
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

    def add_jobs(self, model: "PlannedModel", variant: Variant, **inputs: Link) -> dict[str, Link]:
        weights, settings = model.walkable(), scheme_of(variant).model_dump(exclude_defaults=True)
        file = model.add(
            "checkpoint", [variant.name], settings, **model.calibration(variant), weights=weights, **inputs
        )
        return {"file": file, "reload": model.add("reload", [variant.name], file=file, weights=weights)}

    def estimate_bytes(self, model: "SizedModel", variant: Variant) -> int:
        bits = self.weight_bits(scheme_of(variant))
        if model.outline and model.stock:
            return anatomy.checkpoint_sizes(model.outline, bits).file_bytes
        return int(model.parameters * (bits + 1) / 8)


def method_of(scheme: Scheme) -> SafetensorsMethod:
    method = known_methods()[scheme.method][scheme.format]
    assert isinstance(method, SafetensorsMethod)
    return method


def walk_bytes(work: Workload, *, backward: bool = False) -> int:
    """Estimate the memory of a job that walks the model with the scheme in its settings."""
    scheme = Scheme.model_validate(work.spec.settings)
    length, hessians = work.length or PROBE_TOKENS, method_of(scheme).needs_hessians
    return footprint(work.shapes, scheme, length, hessians=hessians, backward=backward).planned_bytes(work)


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


def _make_folder(job: Job) -> FileResult:
    """Quantize a model into a safetensors folder."""
    from quantmill.evaluate import reload_check
    from quantmill.methods.safetensors import adaptive, reporting, source

    with source.builder(job) as builder, job.output() as path:
        widths, predicted = None, None
        if "sensitivity" in job.spec.parents:
            widths, predicted = adaptive.allocate(job.result("sensitivity", SensitivityResult), builder.scheme)
        built = builder.quantize(path, widths)
        result = reporting.describe(builder, built, path, predicted)
        return result.model_copy(update={"probe": reload_check.probe(builder.probe, built.logits)})


def _reload(job: Job) -> ReloadResult:
    """Load a safetensors variant in this fresh process, and check it against the model that was saved."""
    from transformers import AutoTokenizer

    from quantmill.evaluate import reload_check
    from quantmill.model.tokenizer import Tokenizer
    from quantmill.runtimes.transformers import walked, whole_model

    path, before = job.file("file"), job.result("file", FileResult).probe
    assert before is not None
    trusted, dtype = job.result("weights", WeightsResult).trust_remote_code, measuring_dtype(job)
    if dtype is None:
        return reload_check.check_walked(walked.WalkedRuntime(path, trust_remote_code=trusted), before)
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(path, trust_remote_code=trusted))
    return reload_check.check(whole_model.load(path, dtype=dtype, trust_remote_code=trusted), tokenizer, before)


def _checkpoint_cost(work: Workload) -> Cost:
    rounding_seconds = work.rounding_seconds * (0.3 if work.gpu else 2)
    seconds = 10 + work.tokens * work.token_seconds + work.copying_seconds + rounding_seconds
    return Cost(work.file_bytes, walk_bytes(work), seconds, 4 * work.tokens * work.counts.hidden)


REGISTERED = (
    JobKind(
        "checkpoint",
        ("model", "variant"),
        _make_folder,
        FileResult,
        _checkpoint_cost,
        outputs=(paths.CHECKPOINT,),
        format=SAFETENSORS,
        gpu=GpuUse.ONE,
    ),
    JobKind(
        "reload",
        ("model", "variant"),
        _reload,
        ReloadResult,
        lambda work: Cost(0, work.loaded_bytes, 6 + work.copying_seconds + work.running_seconds(PROBE_TOKENS)),
        gpu=GpuUse.WHOLE_MODEL,
        restorable=True,
    ),
)
