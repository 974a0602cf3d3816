"""This program runs in vLLM's own Python, so it imports nothing of quantmill.

It reads the name of a method of `Worker` with its arguments from standard input, and answers with an error or a result.
"""

import dataclasses
import importlib
import math
import os
import sys
import tempfile
import time
import traceback
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

_LOADED_ELEMENTS = 4096  # The selection reads tensors of up to this size, as vLLM may look at their values.


def kernels(model: Any) -> list[str]:
    """Name the kernels that vLLM has chosen for a model's quantized layers."""
    found = set()
    for layer in model.modules():
        if owner := getattr(layer, "scheme", None):
            chosen = [type(value).__name__ for value in vars(owner).values() if "Kernel" in type(value).__name__]
            found.update(chosen or [type(owner).__name__])
        elif "MoE" in type(owner := getattr(layer, "quant_method", None)).__name__:
            found.add(getattr(getattr(owner, "experts_cls", None), "__name__", type(owner).__name__))
    return sorted(found)


def _kernels_of_process(process: Any) -> list[str]:
    return kernels(process.get_model())


@contextmanager
def _on_card(capability: int) -> Iterator[None]:
    """Make vLLM's choice of quantized kernels, and nothing else, see an NVIDIA card of this compute capability."""
    import torch
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.platforms.interface import DeviceCapability

    card = DeviceCapability(*divmod(capability, 10))
    platform: dict[str, Any] = {"_enum": PlatformEnum.CUDA, "get_device_capability": classmethod(lambda *_, **__: card)}
    operations: dict[str, Any] = {
        "cutlass_scaled_mm_supports_fp8": lambda _: capability >= 89,
        "cutlass_scaled_mm_supports_block_fp8": lambda _: capability >= 90,
        "cutlass_scaled_mm_supports_fp4": lambda _: capability >= 100,
        "cutlass_group_gemm_supported": lambda _: capability >= 90,
    }

    def pretending(function: Any) -> Any:
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            with (
                mock.patch.multiple(type(current_platform), **platform),
                mock.patch.multiple(torch.ops._C, create=True, **operations),
            ):
                return function(*arguments, **keywords)

        return wrapped

    choosers = {
        compressed_tensors.CompressedTensorsConfig: "get_quant_method",
        compressed_tensors.CompressedTensorsLinearMethod: "create_weights",
    }
    with ExitStack() as patches:
        for owner, name in choosers.items():
            patches.enter_context(mock.patch.object(owner, name, pretending(getattr(owner, name))))
        yield


def _shapes(folder: str) -> Iterator[tuple[str, Any]]:
    """Yield a checkpoint's tensors. The large ones have a shape and a type, but no values."""
    from safetensors import safe_open

    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                if math.prod(shape := (stored := file.get_slice(name)).get_shape()) <= _LOADED_ELEMENTS:
                    yield name, file.get_tensor(name)
                else:
                    yield name, stored[:1].new_empty(shape, device="meta")


class Worker:
    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._vllm: Any = importlib.import_module("vllm")
        self._engine: Any = None

    def describe(self) -> tuple[str, list[str]]:
        """Return the type of device that this build has found, if any, and the arguments that its engine takes."""
        from vllm.platforms import current_platform

        return current_platform.device_type, [field.name for field in dataclasses.fields(self._vllm.EngineArgs)]

    def load(self, arguments: dict[str, Any]) -> None:
        """Start an engine with the defaults of `vllm serve`."""
        from vllm.usage.usage_lib import UsageContext

        wanted = self._vllm.EngineArgs(**arguments)
        self._engine = self._vllm.LLMEngine.from_engine_args(wanted, UsageContext.OPENAI_API_SERVER)

    def kernels(self) -> list[str]:
        return sorted({name for found in self._engine.collective_rpc(_kernels_of_process) for name in found})

    def step(self, added: list[tuple[int, list[int], dict[str, Any]]], aborted: list[int]) -> list[dict[str, Any]]:
        """Add and abort requests, and run the engine until it has something to report."""
        from vllm.sampling_params import RequestOutputKind

        if aborted:
            self._engine.abort_request([str(index) for index in aborted])
        for index, tokens, sampling in added:
            kind = RequestOutputKind.FINAL_ONLY if "prompt_logprobs" in sampling else RequestOutputKind.DELTA
            wanted = self._vllm.SamplingParams(**sampling, detokenize=False, flat_logprobs=True, output_kind=kind)
            self._engine.add_request(str(index), {"type": "token", "prompt_token_ids": tokens}, wanted)
        outputs: list[Any] = []
        while not outputs and self._engine.has_unfinished_requests():
            outputs = self._engine.step()
        now = time.monotonic()
        return [
            {
                "request": int(output.request_id),
                "tokens": list(output.outputs[0].token_ids),
                "finish": output.outputs[0].finish_reason,
                "cached": output.num_cached_tokens or 0,
                "time": now,
                "ids": array("i", getattr(output.prompt_logprobs, "token_ids", ())).tobytes(),
                "log_probs": array("f", getattr(output.prompt_logprobs, "logprobs", ())).tobytes(),
            }
            for output in outputs
        ]

    def select(self, arguments: dict[str, Any], capability: int) -> list[str]:
        """Build a model as for such a card, give it the shapes of its tensors, and return its kernels."""
        import torch
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.utils import initialize_model
        from vllm.model_executor.models import registry
        from vllm.utils.torch_utils import set_default_torch_dtype

        registry._run_in_subprocess = lambda inspect: inspect()  # It would import vLLM again for each architecture.
        config = self._vllm.EngineArgs(**arguments).create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            if not torch.distributed.is_initialized():
                distributed.init_distributed_environment(1, 0, f"file://{self._scratch}/group", 0, "gloo")
            distributed.destroy_model_parallel()  # A model with experts needs groups that others lack.
            distributed.initialize_model_parallel()
            with _on_card(capability), torch.device("meta"):
                model = initialize_model(config)
            loaded = model.load_weights(_shapes(arguments["model"]))
        matrices = (name for name, values in model.named_parameters() if values.dim() > 1 and "embed" not in name)
        for name in matrices if loaded is not None else ():
            if name.endswith(("weight", "packed", "weight_scale")) and name not in loaded:
                raise ValueError(f"the checkpoint has nothing that it reads as {name}")
        return kernels(model)


def main() -> None:
    requests, answers = Connection(os.dup(0), writable=False), Connection(os.dup(1), readable=False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # vLLM logs to standard output.
    with tempfile.TemporaryDirectory() as scratch, suppress(EOFError, BrokenPipeError):
        worker = Worker(scratch)
        while True:
            name, arguments = requests.recv()
            try:
                answer = None, getattr(worker, name)(*arguments)
            except Exception as error:  # vLLM refuses with errors of many kinds.
                traceback.print_exc()
                answer = f"{type(error).__name__}: {error}", None  # type: ignore[assignment]
            sys.stdout.flush()
            answers.send(answer)


if __name__ == "__main__":
    main()
