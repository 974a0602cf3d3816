"""This module loads a whole model with transformers."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import accelerate
import torch
import transformers
from torch import Tensor
from transformers.integrations.accelerate import _get_device_map

from quantmill.errors import QuantmillError, one_line
from quantmill.formats import compressed, mlx_families, sinq
from quantmill.model import folder as model_files
from quantmill.model import weight_files
from quantmill.model.checkpoint import Checkpoint
from quantmill.model.streamed import empty_model
from quantmill.quant import precision
from quantmill.records.results import EngineInfo
from quantmill.runtimes.transformers import activations
from quantmill.runtimes.transformers.packed import PackedCheckpoint, PackedWeight
from quantmill.system import devices, heap
from quantmill.system.machine import GPU_BUFFER_BYTES, Machine

_GPU_CONTEXT_BYTES = 10**9  # CUDA has taken at most this much of a GPU by the time that its free memory is read.


def load(
    source: str | os.PathLike[str], *, dtype: Any = "auto", trust_remote_code: bool = False, packed: bool = False
) -> Any:
    """Load a folder or a Hub id, onto any visible GPUs. Jobs have their weights unpacked once, which runs faster."""
    transformers.logging.disable_progress_bar()
    # On a GPU, transformers would fetch kernels from the Hub unless it is told not to.
    options = {"dtype": dtype, "use_kernels": False, "output_loading_info": True}
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        settings = getattr(config, "quantization_config", None) or {}
        # transformers unpacks 4-bit floats to bfloat16 whatever it computes in, and then fails in any other dtype.
        is_ours = compressed.OWN_KEY in settings or (compressed.has_float4(settings) and Path(source).is_dir())
        is_mlx = mlx_families.is_quantized(vars(config)) and "quant_method" not in settings
        if (is_ours or is_mlx) and not Path(source).is_dir():
            raise QuantmillError(f"{source} is read from a folder only; fetch it with `snapshot_download` first")
        is_folder = Path(source).is_dir()
        needs_reader = is_ours or is_mlx or (is_folder and _is_unreadable(Path(source)))
        packed = packed and is_folder and (needs_reader or _would_be_unpacked(config, settings))
        if needs_reader or packed:
            checkpoint = (PackedCheckpoint if packed else Checkpoint)(Path(source))
            module, report = _load_from_checkpoint(checkpoint, config, trust_remote_code, options)
            if is_ours or packed:
                module.set_experts_implementation("eager")  # Only then is each expert multiplied by itself.
                activations.quantize(module, checkpoint)
        else:
            automatic: Any = transformers.AutoModelForCausalLM
            # Some multimodal models, such as Mistral 3, are not listed as language models.
            if (
                type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
                and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            ):
                automatic = transformers.AutoModelForImageTextToText
            empty = partial(automatic.from_config, config, trust_remote_code=trust_remote_code)
            options["device_map"] = device_map(empty, config.dtype if dtype == "auto" else dtype)
            module, report = automatic.from_pretrained(source, trust_remote_code=trust_remote_code, **options)
            # Unpacked experts keep their scales' dtype, which the kernel that a GPU takes for few tokens cannot mix.
            stacked = (own for name, own in module.named_parameters() if own.dim() == 3 and "experts" in name)
            if settings.get("quant_method") == "compressed-tensors" and any(w.dtype != module.dtype for w in stacked):
                module.set_experts_implementation("grouped_mm")
    except (OSError, ValueError, RuntimeError) as error:
        raise QuantmillError(f"transformers cannot load {source} ({one_line(error)}); check its files") from error
    if lost := sorted({*report["missing_keys"], *_unloaded(module)}):
        raise QuantmillError(f"{source} gives no values for {lost[0]}; check that config.json belongs to its weights")
    return (_settle_packed(module) if packed else module).eval()


def _would_be_unpacked(config: Any, settings: Mapping[str, Any]) -> bool:
    """Say whether transformers would unpack a checkpoint whole that quantmill can run packed."""
    if settings.get("quant_method") != compressed.METHOD:
        return settings.get("quant_method") == "mxfp4"
    has_experts = any("experts" in key and value for key, value in config.get_text_config().to_dict().items())
    return compressed.is_plain(settings, has_experts=has_experts)


def _settle_packed(module: Any) -> Any:
    """Move a packed model from the host to any GPUs, by its packed size. Its `state_dict` has plain tensors."""
    weights = {name: own for name, own in module.named_parameters() if isinstance(own, PackedWeight)}
    for weight in weights.values():
        weight.requires_grad_(False)

    def of_equal_size() -> Any:
        empty = type(module)(module.config)
        for name, weight in weights.items():
            empty.get_parameter(name).data = torch.empty(weight.stored_bytes // module.dtype.itemsize)
        return empty

    places = device_map(of_equal_size, module.dtype)
    if isinstance(places, str):
        module.to(places)
    elif places:
        accelerate.dispatch_model(module, places, skip_keys=module._skip_keys_device_placement)

    def unpack(_module: Any, state: dict[str, Tensor], *_: Any) -> None:
        state.update({name: own.unpacked() for name, own in state.items() if isinstance(own, PackedWeight)})

    module.register_state_dict_post_hook(unpack)
    if not places:  # Each product leaves a hole of its matrix's size in the host's heap.
        for block in (own for own in module.modules() if type(own).__name__ in (module._no_split_modules or ())):
            block.register_forward_hook(lambda *_: heap.trim())
    return module


def _is_unreadable(folder: Path) -> bool:
    """Say whether transformers would refuse or misread the tensors in a model's folder."""
    is_sinq = (folder / sinq.SIDECAR).exists()
    return is_sinq or bool(weight_files.wrapped_name(folder)) or model_files.has_unusual_fp8(folder)


@cache
def free_machine() -> Machine:
    """Describe the memory that this job had when it first asked, which is before it loaded a model."""
    device = precision.usual_device()
    sizes = (precision.free_bytes(device, index) + _GPU_CONTEXT_BYTES for index in range(precision.count(device)))
    return Machine(devices.ram_bytes(), tuple(sizes))


def device_map(empty: Callable[[], Any], dtype: Any) -> Any:
    """Spread a model over the GPUs and then the host, by its unpacked size. `empty` makes it without weights.

    transformers would go by the packed size, and run out of memory when the first pass unpacks the weights.
    """
    if (device := precision.usual_device()) == "cpu":
        return None
    with torch.device("meta"):
        module = empty().to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    free = (precision.free_bytes(device, index) for index in range(precision.count(device)))
    room: dict[Any, Any] = {
        i: max(size + _GPU_CONTEXT_BYTES - GPU_BUFFER_BYTES, size // 2) for i, size in enumerate(free)
    }
    places = _get_device_map(module, "auto", room | {"cpu": devices.ram_bytes()}, None)
    if "disk" in places.values():
        raise QuantmillError("the unpacked model does not fit in the GPUs and the memory together; use more of either")
    return device if set(places.values()) == {0} else places


def _load_from_checkpoint(checkpoint: Checkpoint, config: Any, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    folder = checkpoint.folder
    empty = empty_model(folder, trust_remote_code, None)
    config = config.get_text_config() if type(empty.config) is not type(config) else config
    vars(config).pop("quantization_config", None)
    dtype = config.dtype or checkpoint.dtype if options["dtype"] == "auto" else options["dtype"]
    read = checkpoint.read if dtype in ("float32", torch.float32) else checkpoint.plain
    derived, kind = sinq.derived_buffers(empty), cast(Any, type(empty))
    tensors = {key: _LazyTensor(partial(read, key)) for key in checkpoint.keys if key not in derived}
    places = None if isinstance(checkpoint, PackedCheckpoint) else device_map(partial(kind, empty.config), dtype)
    options |= {"dtype": dtype, "device_map": places}
    module, report = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    if (folder / "generation_config.json").exists():
        module.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return module, report


@dataclass
class _LazyTensor:
    """This stands for a tensor until transformers takes it, so that the host never holds what goes to the GPUs."""

    read: Callable[[], Tensor]

    def __getitem__(self, part: Any) -> Tensor:
        return self.read()[part]


def _unloaded(module: Any) -> Iterable[str]:
    """Name the tensors that have no values, leaving out those that are only offloaded from the GPUs."""
    offloaded = [name for name, place in getattr(module, "hf_device_map", {}).items() if place in ("cpu", "disk")]
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return (name for name, tensor in tensors if tensor.is_meta and not name.startswith(tuple(offloaded)))


def engine_info(dtype: str | None) -> EngineInfo:
    """Describe how a model runs. One without a dtype is walked."""
    return EngineInfo(
        runtime="transformers",
        origin=f"torch {torch.__version__}, dtype {dtype or 'float32, one block at a time'}",
        version=transformers.__version__,
        commit=None,
        backend=precision.usual_device().upper(),
        cpu_features=[],
        missing_cpu_features=[],
    )


def unpack_gguf(source: Path, target: Path) -> None:
    """Save a GGUF as a transformers folder in bfloat16. transformers holds the whole model in memory to do so."""
    transformers.logging.disable_progress_bar()
    where: dict[str, Any] = {"pretrained_model_name_or_path": source.parent, "gguf_file": source.name}
    try:
        transformers.AutoTokenizer.from_pretrained(**where).save_pretrained(target)
        where |= {"dtype": torch.bfloat16, "quantization_config": transformers.GgufConfig(dequantize=True)}
        transformers.AutoModelForCausalLM.from_pretrained(**where).save_pretrained(target)
    except (OSError, ValueError, KeyError, NotImplementedError) as error:
        raise QuantmillError(
            f"transformers cannot read the GGUF ({one_line(error)}); "
            "use `method: stock` for it, or name the model's safetensors release"
        ) from error
