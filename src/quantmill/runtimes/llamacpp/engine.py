"""An engine is an installed build of llama.cpp. This module runs its tools and spreads a model over its GPUs."""

import re
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from quantmill.errors import QuantmillError
from quantmill.model.stored import TensorType
from quantmill.records.results import EngineInfo, EngineRequest, Settings
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.library import open_library
from quantmill.system import devices, process

BATCH_TOKENS = 512
ALL_LAYERS = 999


@dataclass(frozen=True)
class Offload:
    gpu_layers: int
    split: list[float] = field(default_factory=list)  # This is each GPU's share of the layers.
    overrides: list[tuple[str, str]] = field(default_factory=list)  # Each maps tensor names to a buffer type.

    @property
    def partial(self) -> bool:
        return self.gpu_layers != ALL_LAYERS

    def arguments(self, *, bench: bool = False) -> list[str]:
        """Return the flags for this placement. llama-bench has other separators, as its commas separate runs."""
        words = ["-ngl", str(self.gpu_layers)]
        if self.split:
            words += ["-ts", ("/" if bench else ",").join(f"{share:g}" for share in self.split)]
        if self.overrides:
            words += ["-ot", (";" if bench else ",").join(map("=".join, self.overrides))]
        return words

    @staticmethod
    def parse(fitted: str) -> "Offload":
        """Read the flags that llama-fit-params prints."""
        if not (line := re.search(r"^-c \d+ -ngl -?\d+.*", fitted, re.MULTILINE)):
            raise QuantmillError(f"engine: cannot read `{fitted.strip()}` from llama-fit-params; use another version")
        words = shlex.split(line[0].replace("\\", "\\\\"))
        flags = dict(zip(words[::2], words[1::2], strict=True))
        layers = int(flags["-ngl"])
        return Offload(
            gpu_layers=ALL_LAYERS if layers < 0 else layers,
            split=[float(share) for share in flags.get("-ts", "").split(",") if share],
            overrides=re.findall(r"([^,]+)=([^,=]+)", flags.get("-ot", "")),
        )


class Engine:
    def __init__(self, request: EngineRequest, threads: int) -> None:
        self.request, self.threads = request, threads
        self.layout, self._provenance = provision.provide(request, threads)
        self._usages: dict[str, str] = {}

    @cached_property
    def _probe(self) -> dict[str, Any]:
        """Ask the library, once, for all that does not depend on a model."""
        with open_library(self.layout) as library:
            return {name: library.call(name) for name in ("system_info", "gpus", "blas", "tensor_types")}

    @cached_property
    def tensor_types(self) -> dict[str, TensorType]:
        return {name: TensorType(*fields) for name, fields in self._probe["tensor_types"].items()}

    @property
    def version(self) -> str:
        return self._provenance.version

    @property
    def gpus(self) -> list[str]:
        return [name for _, name in self._probe["gpus"]]

    def computes_on_gpus(self) -> bool:
        with open_library(self.layout) as library:
            return all(doubled == 2 * 21 for doubled in library.call("compute"))

    @property
    def uses_blas(self) -> bool:
        return bool(self._probe["blas"])

    @cached_property
    def info(self) -> EngineInfo:
        system_info, gpus = self._probe["system_info"], self._probe["gpus"]
        features = re.findall(r"(\w+) = 1\b", system_info.partition("CPU :")[2])
        unneeded = ["AVX_VNNI"] if "AVX512_VNNI" in features else []  # Upstream's builds have only the wider one.
        return EngineInfo(
            **self._provenance.model_dump(),
            backend=gpus[0][0] if gpus else "CPU",
            cpu_features=features,
            missing_cpu_features=[name for name in devices.vector_features() if name not in features + unneeded],
        )

    def run(self, tool: str, *arguments: object, **options: Any) -> str:
        return self.measure(tool, *arguments, **options)[0]

    def measure(self, tool: str, *arguments: object, **options: Any) -> tuple[str, int]:
        """Run a tool, and return its output and its peak resident bytes. It takes `process.measure`'s options."""
        try:
            env = self.layout.environment(self.threads, as_users_run_it=tool == "llama-bench")
            return process.measure([self.layout.tools / tool, *arguments], env=env, **options)
        except QuantmillError:
            if "--help" not in arguments and "--help" in self.usage(tool):  # A tool without help does not run at all.
                self.require(tool, [word for word in map(str, arguments) if re.fullmatch(r"--?[a-z][a-z-]*", word)])
            raise

    def require(self, tool: str, words: Iterable[str]) -> None:
        usage = self.usage(tool)
        lacking = [word for word in words if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", usage)]
        if lacking:
            raise QuantmillError(
                f"engine: the {tool} of llama.cpp {self.version} has no {' or '.join(lacking)}; "
                "use a newer llama.cpp, such as `engine: {release: latest}`"
            )

    def usage(self, tool: str) -> str:
        """Return a tool's help text. Some tools exit with status 1 after printing it."""
        if tool not in self._usages:
            self._usages[tool] = self.run(tool, "--help", check=False, with_errors=True)
        return self._usages[tool]

    @cached_property
    def sizing(self) -> "Engine":
        """Return an engine whose llama-quantize has `--dry-run`, which the default engine for CUDA lacks."""
        if "--dry-run" in self.usage("llama-quantize"):
            return self
        other = Engine(provision.default_request(), self.threads)
        print(f"llama.cpp {self.version} has no dry run, so recipes are those of {other.version}", file=sys.stderr)
        return other

    def types(self) -> list[str]:
        if not (types := re.findall(r"^\s*\d+\s+or\s+(\w+)\s*:", self.usage("llama-quantize"), re.MULTILINE)):
            raise QuantmillError(f"engine: {self.layout.tools}/llama-quantize lists no types; check that it runs")
        return types

    def offload(
        self, model: Path, context: int, sequences: int = 1, settings: Settings | None = None, *, shared: bool = False
    ) -> Offload:
        """Ask llama-fit-params how much of the model fits in the free memory of the visible GPUs.

        A cache that is `shared` between sequences keeps the whole context in its sliding-window layers too.
        """
        if not self.gpus:
            return Offload(gpu_layers=0)
        if not (self.layout.tools / "llama-fit-params").exists():
            raise QuantmillError(
                f"engine: using a GPU needs llama-fit-params in {self.layout.tools}; build it, "
                'or hide the GPUs with CUDA_VISIBLE_DEVICES=""'
            )
        settings = settings or Settings(batch=BATCH_TOKENS, micro_batch=BATCH_TOKENS)
        sizes = ["-c", context, "-np", sequences, *settings.arguments()]
        if shared:
            sizes.append("--swa-full")
        return Offload.parse(self.run("llama-fit-params", "-m", model.absolute(), *sizes))
