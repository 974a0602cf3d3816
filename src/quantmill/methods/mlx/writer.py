"""A folder for mlx-lm has the language model alone, under mlx-lm's names, with its embeddings quantized too."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quantmill.calibration.rounding import RoundedMatrices
from quantmill.config.expansion import Scheme
from quantmill.config.methods import MLX
from quantmill.errors import QuantmillError
from quantmill.formats import mlx, mlx_families
from quantmill.methods.safetensors.writers import FolderWriter
from quantmill.model import folder, matrices, patterns, shards
from quantmill.model.matrices import Matrix
from quantmill.model.streamed import OUTSIDE_BLOCKS, StreamedModel
from quantmill.quant.affine import Affine
from quantmill.quant.uniform import Uniform

_KEY_BYTES = 400  # A stored tensor takes up to this much in a header, the index and the config.


def stored_type(source: torch.dtype) -> torch.dtype:
    return torch.float16 if source == torch.float16 else torch.bfloat16


class Contents:
    """This says what the folder of a model holds: its language model, without any encoder or prediction layer."""

    def __init__(self, model: StreamedModel) -> None:
        self.model, module = model, model.module
        self._source = folder.read_json(model.checkpoint.folder / "config.json")
        self.family = mlx_families.family(self._source)
        self.dtype = stored_type(model.checkpoint.dtype)
        paths = {child: path for path, child in module.named_modules()}
        self.is_tied = module.get_input_embeddings().weight is model.head_weights or "lm_head.weight" not in (
            model.sources
        )
        decoder = f"{paths[module.get_decoder()]}."
        # For each tensor's name in the source, this has its name in a model that has nothing but the language model.
        self.names = {n: f"model.{n.removeprefix(decoder)}" for n in module.state_dict() if n.startswith(decoder)}
        self.names |= {} if self.is_tied else {f"{paths[module.get_output_embeddings()]}.weight": "lm_head.weight"}

    def tensors(self, part: str) -> dict[str, Tensor]:
        """Return the tensors of a block, or those outside the blocks, by their names in the source."""
        if part != OUTSIDE_BLOCKS:
            return dict(self.model.blocks[part].state_dict(prefix=f"{part}."))
        inside = tuple(f"{block}." for block in self.model.blocks)
        return {n: t for n, t in self.model.module.state_dict().items() if n in self.names and not n.startswith(inside)}

    def matrices(self, keep: Sequence[str]) -> list[Matrix]:
        """Return the matrices to quantize, which unlike in other formats include the embeddings and the head."""
        found = [matrix for matrix in matrices.find(self.model, keep) if matrix.name in self.names]
        kept = [*keep, *self.family.unquantized]
        if self.is_tied and "lm_head" in keep:
            kept.append("embed_tokens")
        found.append(matrices.embeddings(self.model))
        found = [m for m in found if not any(patterns.matches(pattern, m.name) for pattern in kept)]
        if not (found := [matrix for matrix in found if matrix.shape[2] % min(mlx_families.GROUPS) == 0]):
            raise QuantmillError("no matrix is left whose rows divide into groups of 32; keep fewer, or use a GGUF")
        return found

    def stored_dtype(self, name: str) -> torch.dtype:
        return torch.float32 if name.endswith(mlx.EXACT) else self.dtype

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for name, tensor in self.model.module.named_parameters() if name in self.names)

    def other_bytes(self, quantized: Sequence[Matrix]) -> tuple[int, int]:
        """Return the bytes of the unquantized tensors, and the most that the headers and the small files take."""
        tensors, packed = self.model.module.state_dict(), {matrix.name for matrix in quantized}
        plain = sum(tensors[n].numel() * self.stored_dtype(n).itemsize for n in self.names if n not in packed)
        keys = sum(len(self.family.keys(own)) * (3 if name in packed else 1) for name, own in self.names.items())
        small_bytes = sum(path.stat().st_size for path in shards.small_files(self.model.checkpoint.folder))
        return plain, small_bytes + len(json.dumps(self.config(), indent=2)) + _KEY_BYTES * (keys + 4)

    def config(self) -> dict[str, Any]:
        """Return the config with every default written out, since those of mlx-lm are not those of transformers."""
        known = self.model.module.config.get_text_config()
        own = mlx_families.language_model(self._source) | json.loads(known.to_json_string(use_diff=False))
        own |= {alias: own[key] for alias, key in known.attribute_map.items() if key in own}
        for key in ("quantization_config", "_name_or_path", "auto_map", "torch_dtype"):
            own.pop(key, None)
        own |= {"tie_word_embeddings": self.is_tied, "dtype": str(self.dtype).removeprefix("torch.")}
        own |= {key: self._source[key] for key in ["eos_token_id"] if self._source.get(key) is not None}
        return mlx_families.config_for(own | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[known.model_type]]})


class MlxWriter(FolderWriter):
    layout, framework, can_be_symmetric = MLX, "mlx", False

    @cached_property
    def _contents(self) -> Contents:
        return Contents(self._model)

    @classmethod
    def matrices(cls, model: StreamedModel, scheme: Scheme) -> list[Matrix]:
        return Contents(model).matrices(scheme.keep)

    @classmethod
    def parameters(cls, model: StreamedModel) -> int:
        return Contents(model).parameters

    @classmethod
    def stored_bytes(cls, model: StreamedModel, matrix: Matrix, grid: Uniform) -> int:
        assert isinstance(grid, Affine)
        return int(matrix.elements * grid.weight_bits) // 8

    @classmethod
    def other_bytes(cls, model: StreamedModel, quantized: Sequence[Matrix]) -> tuple[int, int]:
        return Contents(model).other_bytes(quantized)

    def tensor_types(self, quantized: Mapping[str, str]) -> dict[str, str]:
        plain = "F16" if self._contents.dtype == torch.float16 else "BF16"
        return {own: quantized.get(name, plain) for name, own in self._contents.names.items()}

    def notes(self) -> list[str]:
        if all(grid.bits == 8 for grid in self.grids.values()):
            return ["every matrix has 8 bits, which is the most that MLX has"]
        return []

    def quantized(self, matrix: Matrix, rounded: RoundedMatrices) -> None:
        grid = rounded.grid
        assert isinstance(grid, Affine)
        codes, *others = grid.stored(rounded.levels, rounded.scales)
        parts = [part if matrix.fused else part[0] for part in (mlx.pack(codes, grid.bits), *others)]
        keys = self._contents.family.keys(self._contents.names[matrix.name])
        for index, stem in enumerate(key.removesuffix(".weight") for key in keys):
            self._layer_settings[stem] = {"group_size": grid.group, "bits": grid.bits}
            for word, part in zip(mlx.PARTS, parts, strict=True):
                self._shards.add(f"{stem}.{word}", part.chunk(len(keys), -2)[index])
        self._replaced.add(matrix.name)

    def unquantized(self, part: str, changed: Collection[str]) -> None:
        """Write what is left of a part that the caller holds, and round it in memory to what is stored."""
        contents, family = self._contents, self._contents.family
        for name, tensor in contents.tensors(part).items():
            if name not in self._replaced:
                keys = family.keys(own := contents.names[name])
                stored = mlx.to_stored(family, own, tensor).to(contents.stored_dtype(name))
                tensor.copy_(mlx.from_stored(family, own, stored))
                for key, values in zip(keys, stored.chunk(len(keys), -2) if keys[1:] else [stored], strict=True):
                    self._shards.add(key, values)

    def finish(self) -> int:
        """Write the config, in which each layer has its own bits and group, and return the bytes of all tensors."""
        self._shards.finish(self._contents.model.checkpoint.folder, None)
        (usual, _), *_ = Counter(tuple(layer.items()) for layer in self._layer_settings.values()).most_common()
        settings = dict(usual) | {"mode": "affine"}
        config = self._contents.config() | {
            mlx_families.KEY: settings | self._layer_settings,
            "quantization_config": settings,
        }
        (self._shards.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        return sum(self._shards.sizes.values())
