"""This module writes the record of a safetensors variant."""

from pathlib import Path

from quantmill import files
from quantmill.methods.safetensors.building import Builder, Built
from quantmill.methods.safetensors.method import method_of
from quantmill.records.checkpoints import Quantization
from quantmill.records.results import FileResult
from quantmill.runtimes.transformers import whole_model
from quantmill.schema import fingerprint


def describe(builder: Builder, built: Built, folder: Path, predicted_kld: float | None) -> FileResult:
    """Describe the folder that was built. Its hash is that of its files' names and hashes."""
    scheme, module, dtype = builder.scheme, builder.model.module, builder.model.checkpoint.dtype
    quantized = {m.name: method_of(scheme).kind(scheme, grid.bits) for m, grid in built.writer.grids.items()}
    plain = {"torch.bfloat16": "BF16", "torch.float16": "F16"}.get(str(dtype), "F32")
    hashes = {str(path.relative_to(folder)): files.sha256(path) for path in files.walk(folder)}
    parameters = module.num_parameters()
    return FileResult(
        type=" + ".join(sorted(set(quantized.values()))),
        bytes=files.size_bytes(folder),
        sha256=fingerprint(hashes),
        tensors_sha256=fingerprint([scheme.activations, [v for k, v in hashes.items() if k.endswith(".safetensors")]]),
        parameters=parameters,
        bpw=8 * built.tensor_bytes / parameters,
        tensor_types={name: quantized.get(name, plain) for name, _ in module.named_parameters()},
        fallback_tensors=[],
        engine=whole_model.engine_info("float32"),
        quantization=Quantization(
            layout=built.writer.layout,
            group_size=built.group_size,
            symmetric=scheme.symmetric,
            activations=scheme.activations,
            predicted_kld=predicted_kld,
            needs_loader=not built.writer.is_for_transformers,
            cache_scales=scheme.cache_scales,
            unseen=built.unreached,
            notes=built.writer.notes() + ["no scales could be folded into this architecture"] * (built.folded == 0),
        ),
    )
