"""These are the keys of `engine`, which says where llama.cpp comes from."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from quantmill.config.fields import Text
from quantmill.schema import Strict

AUTO, PACKAGED = "auto", "packaged"
NEWEST = (AUTO, "latest")
TAG = r"v\d+\.\d+\.\d+|b\d+"
FOR_NEW_PROJECTS = {"release": AUTO}


def is_release(word: str) -> bool:
    return word in NEWEST or bool(re.fullmatch(TAG, word))


class EngineSettings(Strict):
    release: Text | None = Field(None, description="Upstream's prebuilt release: a tag, `latest` or `auto`.")
    backend: Literal["rocm", "vulkan"] | None = Field(None, description="The `release`'s build for other GPUs.")
    git: Text | None = Field(None, description="A llama.cpp repository to clone and build.")
    ref: Text | None = Field(None, description="The tag, branch or full commit of `git`. Default: its HEAD.")
    source: Text | None = Field(None, description="A llama.cpp source tree to build.")
    path: Text | None = Field(None, description="A finished build: its source, build or install folder.")
    converter: Text | None = Field(None, description="The convert_hf_to_gguf.py for a `path` that has none.")
    cuda: bool | None = Field(None, description="Use NVIDIA GPUs. Default: if one is visible.")

    @property
    def is_packaged(self) -> bool:
        return not (self.release or self.git or self.source or self.path)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(bool(origin) for origin in (self.release, self.git, self.source, self.path)) > 1:
            raise ValueError("give at most one of release, git, source and path")
        if self.release and not is_release(self.release):
            raise ValueError(f'release: "{self.release}" is not `latest`, `auto` or a tag such as v1.0.0 or b9222')
        if self.backend and (self.cuda or not self.release):
            raise ValueError("backend needs release, and goes without cuda; write `release: latest`, or remove it")
        if self.ref and not self.git:
            raise ValueError("ref needs git; add `git: https://github.com/ggml-org/llama.cpp`")
        if self.converter and not self.path:
            raise ValueError("converter applies to path only, as other engines bring their own; remove it")
        if self.path and self.cuda:
            raise ValueError("cuda: true does not apply to path, which is already built; remove it")
        return self
