"""The record of a safetensors variant."""

from pathlib import Path

from quantmill import files
from quantmill.fit.groups import SINQ_METHODS
from quantmill.formats import compressed, sinq
from quantmill.methods.safetensors.building import Builder, Built
from quantmill.records.checkpoints import Quantization
from quantmill.records.results import FileResult
from quantmill.runtimes.transformers import loading
from quantmill.schema import fingerprint


def describe(builder: Builder, built: Built, folder: Path, predicted_kld: float | None) -> FileResult:
    """A folder's hash is that of its files' names and hashes."""
    scheme, module, dtype = builder.scheme, builder.model.module, builder.model.checkpoint.dtype
    is_sinq = scheme.method in SINQ_METHODS
    family = "SINQ" if is_sinq else "FP" if scheme.method == "fp8" else "INT"
    plain = {"torch.bfloat16": "BF16", "torch.float16": "F16"}.get(str(dtype), "F32")
    kinds = {
        name: f"{family}{built.bits[name]}" if name in built.bits else plain for name, _ in module.named_parameters()
    }
    experts = not is_sinq and any(module.get_parameter(name).dim() == 3 for name in built.bits)
    notes = {
        "its experts are symmetric, as transformers reads no zero points for them": experts and not scheme.symmetric,
        "its experts take 16-bit activations, as transformers reads no other integer form of them": (
            experts and scheme.activations and family == "INT"
        ),
        "no scales could be folded into this architecture": built.folded == 0,
    }
    hashes = {path.name: files.sha256(path) for path in sorted(folder.iterdir())}
    parameters = module.num_parameters()
    return FileResult(
        type=" + ".join(sorted({kinds[name] for name in built.bits})),
        bytes=sum(path.stat().st_size for path in folder.iterdir()),
        sha256=fingerprint(hashes),
        tensors_sha256=fingerprint([scheme.activations, [v for k, v in hashes.items() if k.endswith(".safetensors")]]),
        parameters=parameters,
        bpw=8 * built.tensor_bytes / parameters,
        tensor_types=kinds,
        fallback_tensors=[],
        engine=loading.engine_info("float32"),
        quantization=Quantization(
            layout=sinq.METHOD if is_sinq else compressed.METHOD,
            group_size=built.group_size,
            symmetric=scheme.symmetric,
            activations=scheme.activations,
            predicted_kld=predicted_kld,
            unseen=built.unseen,
            notes=[note for note, holds in notes.items() if holds],
        ),
    )
