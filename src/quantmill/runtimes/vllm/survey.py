"""This program prints which distribution gives its Python the module `vllm`, and the versions that matter."""

import json
from importlib import metadata


def version_of(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def main() -> None:
    owner = "vllm" if version_of("vllm") else next(iter(metadata.packages_distributions().get("vllm", ())), None)
    versions = {name: version_of(name) for name in ("torch", "transformers", "compressed-tensors")}
    versions["vllm"] = owner and version_of(owner)
    print(json.dumps([owner, {name: version for name, version in versions.items() if version}]))


if __name__ == "__main__":
    main()
