"""This module defines the keys of an entry in `variants`. Each method says which of them it takes."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator, model_validator

from quantmill.config import gguf_types
from quantmill.config.fields import CacheType, Count, Location, Text, Texts, Tokens, as_list, corpus_or_false, listed
from quantmill.config.methods import EXISTING, GGUF, MLX, MethodSyntax, known_methods
from quantmill.config.sizes import parse_bytes, parse_gib
from quantmill.errors import suggestion
from quantmill.schema import Strict

MOST_VARIANTS = 1000
TYPE_SHAPE = re.compile(r"[A-Z]+\d+(_[A-Z0-9]+)*")  # An engine's types have names like this.
MEASURED_MATRICES = ("own", "shared")  # Any other value of `imatrix` is a path.


def names_gguf(source: str) -> bool:
    """Say whether a path or a Hub id, with any revision, is that of a GGUF."""
    return bool(re.search(r"\.gguf(@.+)?$", source))


def _check_methods(methods: list[str]) -> list[str]:
    for method in methods:
        if method.lower() not in known_methods():
            raise ValueError(f'"{method}" is not a method; {suggestion(method, known_methods())}')
    return [method.lower() for method in methods]


def _list_methods(schema: dict[str, Any]) -> None:
    schema["description"] = f"One or more of {', '.join(known_methods())}."


def _as_size(value: Any) -> str:
    parse_bytes(value)
    return str(value).strip()


def _as_keep(value: Any) -> Any:
    """Read `keep` as a mapping from patterns to types. A pattern without a type keeps its tensors unquantized."""
    if isinstance(value, dict):
        return value
    patterns = as_list(value)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("give a list of patterns, or a mapping from patterns to types such as {token_embd: Q8_0}")
    return dict.fromkeys(patterns)


def _check_tensor_type(kind: str) -> str:
    if kind.upper() not in gguf_types.ALL_TYPES:
        raise ValueError(f'"{kind}" is not a tensor type; {suggestion(kind, gguf_types.ALL_TYPES)}')
    return kind.upper()


def _as_devices(value: Any) -> Any:
    """Turn a device name such as `4090`, which YAML reads as a number, back into text."""
    return str(value) if type(value) is int else value


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _as_group(value: Any) -> Any:
    if _lowered(value) != "auto" and not (type(value) is int and value > 0 and value % 16 == 0):
        raise ValueError(f"{value} is not a group size; give auto, or a multiple of 16 such as 128")
    return _lowered(value)


Bits = Annotated[float, Field(gt=0, le=32)]
Size = Annotated[str, BeforeValidator(_as_size, json_schema_input_type=str | int)]
Ram = Annotated[float, BeforeValidator(parse_gib, json_schema_input_type=str | float)]
Devices = Annotated[Text, BeforeValidator(_as_devices, json_schema_input_type=str | int)]
PrunedShare = Annotated[float, Field(ge=0, lt=1)]
Nats = Annotated[float, Field(gt=0)]
Group = Annotated[Any, BeforeValidator(_as_group, json_schema_input_type=int | Literal["auto"])]
Format = Annotated[Literal["gguf", "safetensors", "mlx"], BeforeValidator(_lowered)]
Granularity = Annotated[Literal["channel", "tensor", "block"], BeforeValidator(_lowered)]
Range = Annotated[Literal["minmax", "percentile", "mse"], BeforeValidator(_lowered)]
Imatrix = Annotated[Text, AfterValidator(lambda word: word.lower() if word.lower() in MEASURED_MATRICES else word)]
Effort = Annotated[Literal["normal", "high"], BeforeValidator(_lowered)]
LayerType = Annotated[Literal["int4", "nvfp4", "mxfp4", "int8", "fp8"], BeforeValidator(_lowered)]
Tiling = Annotated[Literal["1d", "2d"], BeforeValidator(_lowered)]
Kept = Annotated[
    dict[Text, Annotated[str, AfterValidator(_check_tensor_type)] | None],
    BeforeValidator(_as_keep, json_schema_input_type=str | list[str] | dict[str, str | None]),
]


class FitTarget(Strict):
    gpu: Devices = Field(description="A device, or several, as in `2x RTX 3090` or `RTX 5090 + RTX 4090`.")
    ram: Ram | None = Field(None, description="The host's RAM, such as `256GB`, which may then hold experts.")
    context: Tokens = Field(description="Tokens of each sequence, such as `8192` or `32k`.")
    sequences: Count = Field(1, description="Sequences that are served at once.")
    cache_type: CacheType = Field("f16", description="The type of the KV cache, such as `q8_0`.")
    min_tps: Annotated[float, Field(gt=0)] | None = Field(None, description="With `ram`: the decode speed to keep.")

    @model_validator(mode="after")
    def _speed_needs_ram(self) -> Self:
        if self.min_tps and not self.ram:
            raise ValueError("min_tps limits what is kept in RAM; add `ram`, or remove the key")
        return self


class VariantEntry(Strict):
    method: Annotated[Texts, AfterValidator(_check_methods)] = Field(min_length=1, json_schema_extra=_list_methods)
    format: Annotated[list[Format], listed(Format)] = Field(
        [], description="`gguf` or `safetensors` for awq, sinq and asinq, and `gguf` or `mlx` for tuned."
    )
    type: Texts = Field(
        [],
        description="For `stock` and `format: gguf`: any type of llama-quantize, or a recipe such as `Q4_K_L`.",
    )
    match: Texts = Field(
        [], description="For `tuned`: be no larger than the row of this name, or the stock file of this type."
    )
    bpw: Annotated[list[Bits], listed(Bits)] = Field(
        [], description="For `tuned` and `adaptive`: at most this many bits per weight."
    )
    size: Annotated[list[Size], listed(Size)] = Field(
        [], description="For `tuned` and `adaptive`: at most this size, such as `200MB` or `22.5GiB`."
    )
    fit: Annotated[list[FitTarget], listed(FitTarget)] = Field(
        [], description="For `tuned`: the best file that a machine runs with a context."
    )
    kld: Annotated[list[Nats], listed(Nats)] = Field(
        [], description="The smallest variant within this KLD, as measured for `tuned` and predicted for `adaptive`."
    )
    bits: Annotated[list[Count], listed(Count)] = Field(
        [], description="For `rtn`, `gptq`, `awq`, `sinq` and `asinq`: the bits of each weight. Default: 4."
    )
    group_size: Annotated[list[Group], listed(Group)] = Field(
        [], description="The weights of a row that share a scale. Default: `auto`."
    )
    granularity: Annotated[list[Granularity], listed(Granularity)] = Field(
        [],
        description="For `int8` and `fp8`: a scale for each `channel` (the default), each `tensor` "
        "or, in `fp8`, each `block` of 128 by 128.",
    )
    symmetric: Annotated[list[bool], listed(bool)] = Field(
        [], description="For `int8`, `rtn`, `gptq` and `awq`: `false` adds zero points. Default: `true`."
    )
    range: Annotated[list[Range], listed(Range)] = Field(
        [],
        description="For `int8` and `rtn`: the levels span the `minmax`, the 99.9th `percentile`, "
        "or what has the least `mse`. Default: `minmax`.",
    )
    activations: Annotated[list[bool], listed(bool)] = Field(
        [], description="Quantize activations too. Default: `true` for `fp8`, `false` for `int8`, `nvfp4` and `mxfp4`."
    )
    cache_scales: Annotated[list[bool], listed(bool)] = Field(
        [], description="For compressed-tensors variants: calibrate scales for an FP8 cache, which vLLM then uses."
    )
    types: Annotated[list[LayerType], listed(LayerType)] = Field(
        [], description="For `adaptive`: its 4-bit and its 8-bit type. Default: `[int4, int8]`."
    )
    tiling: Annotated[list[Tiling], listed(Tiling)] = Field(
        [], description="For `sinq` and `asinq`: balance strips of columns (`1d`, the default) or squares (`2d`)."
    )
    keep: Kept = Field(
        {},
        description="Patterns of tensors to leave unquantized or, for `tuned`, patterns with types. "
        "Default: `lm_head`; none for `tuned`.",
    )
    fold: bool = Field(
        False,
        description="For `tuned`, `gptq`, `nvfp4`, `mxfp4` and `int8`: move scales between neighbouring tensors. "
        "The name then ends in `-folded`, and the original's LoRA adapters do not fit.",
    )
    pad: bool = Field(False, description="For `tuned`: pad feed-forward widths to multiples of 256 with zeros.")
    effort: Annotated[list[Effort], listed(Effort)] = Field(
        [],
        description="For `tuned`: `high` trains the file's scales against the model's own output. Default: `normal`.",
    )
    tokens: Annotated[list[Tokens], listed(Tokens)] = Field(
        [], description="For `effort: high`: how much text the training sees, such as `500k` or `2M`."
    )
    imatrix: Imatrix = Field(
        "own",
        description="For `stock`: the importance matrix. llama-imatrix makes its `own`, `shared` takes it from the "
        "tuned calibration, and anything else is the path of one. Default: the model's.",
    )
    tensor_types: Location | None = Field(
        None, description="For `stock`: a file of `PATTERN=TYPE` rules, or a GGUF whose types to copy, as in `source`."
    )
    raise_unreached: bool = Field(
        True, description="For `stock` and `format: gguf`: give 4 bits to tensors with experts that calibration missed."
    )
    max_memory: Size | None = Field(
        None, description="For all but `stock`: the most memory to use, on the GPU if there is one."
    )
    source: Annotated[list[Location], listed(Location)] = Field(
        [], description="For `existing`: a GGUF or a model's folder, as a path, a Hub URL, an id or `id/file.gguf`."
    )
    model: Text | None = Field(
        None, description="For `existing`: the name of the model that it is a variant of. Default: the only one."
    )
    calibration: Annotated[Texts | Literal[False], WrapValidator(corpus_or_false)] = Field(
        [], description="A corpus to use in place of the top-level `calibration`, or `false` for a static `stock` file."
    )
    prune_experts: Annotated[list[PrunedShare], listed(PrunedShare)] = Field(
        [], description="First remove this share of each layer's experts, such as `0.25`, or `[0, 0.25]` to compare."
    )
    prune_if_better: Annotated[list[PrunedShare], listed(PrunedShare)] = Field(
        [],
        description="For `tuned` with `size` or `fit`: also try these shares for `prune_experts`, and keep the one "
        "file that measures best.",
    )
    name: Text | None = Field(
        None,
        description="The row's name. It may hold `{method}`, `{type}`, `{target}`, `{bits}` and `{calibration}`. "
        "Default: as in `Q4_K_M`, `tuned-Q4_K_M` or `gptq-4bit-g64`, with `-{calibration}` on another corpus.",
    )

    def methods(self) -> list[MethodSyntax]:
        """Return the registered method for each combination of `method` and `format`."""
        return [_in_format(name, form) for name in self.method for form in self.format or [*known_methods()[name]][:1]]

    def given(self, method: MethodSyntax) -> dict[str, Any]:
        """Return the keys that are set, of those that this method takes."""
        return {key: getattr(self, key) for key in method.keys if self._is_set(key)}

    def require_folding(self, method: str) -> None:
        """Refuse `fold: false` for a method that is a fold by definition."""
        if "fold" in self.model_fields_set and not self.fold:
            raise ValueError(
                f"{method} always folds; remove `fold`, or use tuned or gptq for a file that takes adapters"
            )

    def _is_set(self, key: str) -> bool:
        return bool(getattr(self, key) != type(self).model_fields[key].default)

    @model_validator(mode="after")
    def _keys_suit_methods(self) -> Self:
        if len(self.method) * len(self.format or [1]) > MOST_VARIANTS:
            raise ValueError(f"its lists give more than the limit of {MOST_VARIANTS} variants; shorten them")
        taken = {key for method in self.methods() for key in method.keys}
        for key in (key for key in type(self).model_fields if key not in taken and self._is_set(key)):
            if takers := [name for name, forms in known_methods().items() if key in next(iter(forms.values())).keys]:
                fix = (
                    "write `match` for the size of a stock type" if key == "type" and "match" in taken else "remove it"
                )
                own = (next(iter(known_methods()[name])) for name in self.method if name in takers)
                where = next((f" in {form}" for form in own), "")
                methods = ", ".join(takers) + (" methods" if takers[1:] else " method")
                raise ValueError(f"{key} applies only to the {methods}{where}; {fix}")
        for method in self.methods():
            method.check_entry(self)
            given, targets = self.given(method), method.targets
            if targets and len(given.keys() & targets) != 1:
                raise ValueError(
                    f"{'an' if method.name[0] in 'aeiou' else 'a'} {method.name} variant needs exactly one of "
                    f"{', '.join(targets[:-1])} and {targets[-1]}, such as `{method.target_example}`"
                )
            for bits in set(given.get("bits", ())) - set(method.bits):
                raise ValueError(
                    f"{method.name} has no {bits}-bit form; choose from {', '.join(map(str, method.bits))}"
                )
        return self


def _in_format(name: str, form: str) -> MethodSyntax:
    if method := known_methods()[name].get(form):
        return method
    if form == GGUF:
        problem = "rounds to levels that no GGUF type holds, and rounding again would lose them"
    elif form == MLX:
        problem = "has no MLX form"
    else:
        problem = "gives llama.cpp's block types, which only a GGUF holds"
    others = ", ".join(other for other, forms in known_methods().items() if form in forms and other != EXISTING)
    raise ValueError(f"{name} {problem}; remove `format`, or choose from {others}")
