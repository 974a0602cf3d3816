"""This is the model behind `lm-eval run --model quantmill --model_args pretrained=FILE`."""

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from quantmill.backends.llamacpp import open_gguf
from quantmill.backends.transformers import open_folder
from quantmill.config.engine import EngineSettings
from quantmill.config.gguf_types import CACHE_BITS
from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks.model import RuntimeLM
from quantmill.records.results import EngineRequest
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import devices

_SET_BY_LM_EVAL = {"batch_size", "max_batch_size", "device"}


class Standalone(RuntimeLM):
    def __init__(
        self,
        pretrained: str,
        *,
        max_length: int | None = None,
        sequences: int | None = None,
        engine: str | None = None,
        threads: int | None = None,
        cache_type: str = "f16",
        dtype: str = "auto",
        trust_remote_code: bool = False,
        **others: Any,
    ) -> None:
        if unknown := sorted(others.keys() - _SET_BY_LM_EVAL):
            raise QuantmillError(f"model_args: {unknown[0]} is unknown; docs/commands.md lists the arguments")
        if cache_type not in CACHE_BITS:
            raise QuantmillError(f"model_args: {cache_type} is not a cache type; choose from {', '.join(CACHE_BITS)}")
        path, stack = Path(pretrained).expanduser(), ExitStack()
        weakref.finalize(self, stack.close)
        if path.suffix.lower() == ".gguf" or path.is_file():
            if not path.is_file():
                raise QuantmillError(f"model_args: {pretrained} does not exist; relative paths start from {Path.cwd()}")
            config = EngineSettings.model_validate({"path": engine})
            request = provision.decide_cuda(EngineRequest(config=config, identity=provision.local_identity(config)))
            backend = open_gguf(Engine(request, threads or devices.cores()), path, cache_type=cache_type)
        else:
            source = str(path) if path.is_dir() else pretrained
            backend = open_folder(source, dtype=dtype, trust_remote_code=trust_remote_code)
        opener, tokenizer, context = stack.enter_context(backend)
        super().__init__(opener, tokenizer, max_length or context, sequences)
