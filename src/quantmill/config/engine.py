"""These are the keys of `engine`, which says where llama.cpp comes from."""

from typing import Self

from pydantic import Field, model_validator

from quantmill.config.fields import (
    Text,
)
from quantmill.schema import Strict


class EngineSettings(Strict):
    git: Text | None = Field(None, description="A llama.cpp repository to clone and build.")
    ref: Text | None = Field(None, description="The tag, branch or full commit of `git`. Default: its HEAD.")
    source: Text | None = Field(None, description="A llama.cpp source tree to build.")
    path: Text | None = Field(None, description="A finished build: its source, build or install folder.")
    converter: Text | None = Field(None, description="The convert_hf_to_gguf.py for a `path` that has none.")
    cuda: bool | None = Field(None, description="Build or install for CUDA. Default: if a GPU is visible.")

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(bool(origin) for origin in (self.git, self.source, self.path)) > 1:
            raise ValueError("give at most one of git, source and path")
        if self.ref and not self.git:
            raise ValueError("ref needs git; add `git: https://github.com/ggml-org/llama.cpp`")
        if self.converter and not self.path:
            raise ValueError("converter applies to path only, as other engines bring their own; remove it")
        if self.path and self.cuda is not None:
            raise ValueError("cuda does not apply to path, which is already built; remove it")
        return self
