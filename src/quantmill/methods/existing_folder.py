"""This job takes in someone else's safetensors or MLX folder. It imports torch only when it runs."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantmill import paths
from quantmill.backends import placement
from quantmill.config.methods import MLX, SAFETENSORS
from quantmill.corpus import prompts
from quantmill.errors import QuantmillError, one_line
from quantmill.formats import gguf_header, mlx_families
from quantmill.jobs.costs import Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, JobKind
from quantmill.methods import sameness
from quantmill.methods.safetensors.jobs import PROBE_TOKENS
from quantmill.model import folder, tokenizer, weight_files
from quantmill.records.checkpoints import Quantization
from quantmill.records.lock import ModelPin
from quantmill.records.results import FileResult, WeightsResult
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.schema import fingerprint

STEPS = {SAFETENSORS: "existing_checkpoint", MLX: "existing_mlx"}


def _take_in(job: Job) -> FileResult:
    """Make a folder of links to the pinned files, and run a probe text through it. Its code is never run."""
    from quantmill.evaluate import reload_check
    from quantmill.model.streamed import StreamedModel
    from quantmill.runtimes.transformers import whole_model

    pin, name = job.result("download", ModelPin), job.spec.key["variant"]
    weights = WeightsResult(pin=pin, trust_remote_code=False)
    with folder.view(weights, name, weights=True) as source, job.output() as path:
        sameness.refuse(pin.source, job.spec.key["model"], _difference(job, pin, source))
        shutil.copytree(source, path, symlinks=True)
        tokens = tokenizer.load(weights, name).with_special(prompts.probe_text())[:PROBE_TOKENS]
        try:
            model = StreamedModel(path)
        except (ValueError, KeyError) as error:
            raise QuantmillError(f"cannot read {pin.source} ({one_line(error)}); check its files") from error
        quantized, quantization = _describe(path, pin.shape.quantization)
        plain = weight_files.lossless_type(path)
        parameters = model.module.num_parameters()
        matrices = (key for key in weight_files.dtypes(sorted(path.iterdir())) if key.endswith(".weight"))
        return FileResult(
            type=" + ".join(sorted(set(quantized.values()))) or (pin.shape.quantization or plain).upper(),
            bytes=sum(file.bytes for file in pin.files.values()),
            sha256=fingerprint(pin.model_dump(include={"files"})),
            tensors_sha256=fingerprint([pin.files[file].model_dump() for file in pin.weight_files]),
            parameters=parameters,
            bpw=8 * _tensor_bytes(path, pin) / parameters,
            tensor_types=dict.fromkeys(matrices, plain) | quantized,
            fallback_tensors=[],
            engine=whole_model.engine_info("float32"),
            probe=reload_check.probe(tokens, model.logits(tokens)),
            quantization=quantization,
        )


def _difference(job: Job, pin: ModelPin, source: Path) -> str | None:
    """Say how the folder differs from the model. Only a model that is a GGUF has a shape that planning cannot see."""
    model = job.result("weights", WeightsResult)
    if model.pin.is_gguf:
        shape = sameness.shape_of(gguf_files.outline(job.engine, job.file("reference"))[0])
        ours = gguf_header.read(job.file("reference")).ordinary_tokens()
        return sameness.of_shapes(pin.shape, shape) or sameness.of_tokens(_ordinary_tokens(source, False), ours)
    with folder.view(model, job.spec.key["model"], weights=False) as own:
        return sameness.of_tokens(_ordinary_tokens(source, False), _ordinary_tokens(own, model.trust_remote_code))


def _tensor_bytes(path: Path, pin: ModelPin) -> int:
    """Return the size of the weight files, without the headers of those that are safetensors."""
    tensors = (
        tensor for file in path.glob("*.safetensors") for tensor in weight_files.safetensors_header(file).values()
    )
    return sum(stop - start for start, stop in (tensor["data_offsets"] for tensor in tensors)) or pin.weight_bytes


def _ordinary_tokens(source: Path, trust_remote_code: bool) -> dict[int, str]:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises a plain Exception.
        raise QuantmillError(
            f"transformers cannot load the tokenizer of {source.name} ({one_line(error)}); check its files. "
            "The code of an existing variant is never run"
        ) from error
    added = set(loaded.added_tokens_decoder)
    return {token: word for word, token in loaded.get_vocab().items() if token not in added}


def _describe(path: Path, layout: str | None) -> tuple[dict[str, str], Quantization | None]:
    """Return the type of each quantized matrix and how the folder is quantized, as its own settings say."""
    from quantmill.formats import compressed, sinq

    config, stored = folder.read_json(path / "config.json"), weight_files.dtypes(sorted(path.iterdir()))
    settings, activations = folder.quantization(config), False
    if layout == MLX:
        usual = config[mlx_families.KEY]
        stems = (key.removesuffix(".scales") for key in stored if key.endswith(".scales"))
        grids = {stem: mlx_families.layer_settings(usual, stem) for stem in stems}
        kinds = {stem: f"INT{grid['bits']}_G{grid['group_size']}" for stem, grid in grids.items()}
    elif layout == sinq.METHOD:
        grids = {stem: layer["meta"] for stem, layer in folder.read_json(path / sinq.SIDECAR).items()}
        kinds = {stem: f"SINQ{grid['nbits']}" for stem, grid in grids.items()}
    elif layout == compressed.METHOD:
        stems = (key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale"))
        groups = {stem: _group_of(stem, settings) for stem in stems}
        grids = {stem: group["weights"] for stem, group in groups.items()}
        kinds = {stem: _compressed_type(grid) for stem, grid in grids.items()}
        activations = any(group.get("input_activations") for group in groups.values())
    else:
        return {}, None
    sizes = {grid.get("group_size") for grid in grids.values()}
    return {f"{stem}.weight": kind for stem, kind in kinds.items()}, Quantization(
        layout=layout,
        group_size=sizes.pop() if len(sizes) == 1 else None,
        symmetric=layout == compressed.METHOD and all(grid.get("symmetric", True) for grid in grids.values()),
        activations=activations,
        cache_scales=bool(settings.get("kv_cache_scheme")),
        needs_loader=layout == sinq.METHOD or compressed.OWN_KEY in settings,
    )


def _group_of(module: str, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the group of a compressed-tensors config that names the module, or else that of all linear layers."""
    from compressed_tensors.utils.match import match_name

    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    named = (group for group in groups if any(match_name(module, target) for target in group["targets"]))
    general = (group for group in groups if "Linear" in group["targets"])
    return next(named, None) or next(general, groups[0])  # type: ignore[no-any-return]


def _compressed_type(grid: Mapping[str, Any]) -> str:
    bits = grid.get("num_bits", 8)
    if grid.get("type") != "float":
        return f"INT{bits}"
    return "FP8" if bits == 8 else "NVFP4" if grid.get("group_size") == 16 else "MXFP4"


def _cost(work: Workload) -> Cost:
    return Cost(0, placement.walk_bytes(work), 10 + placement.walk_seconds(work, PROBE_TOKENS))


KINDS = tuple(
    JobKind(
        STEPS[form], ("model", "variant"), _take_in, FileResult, _cost, outputs=(output,), format=form, gpu=GpuUse.ONE
    )
    for form, output in ((SAFETENSORS, paths.EXISTING_CHECKPOINT), (MLX, paths.EXISTING_MLX))
)
