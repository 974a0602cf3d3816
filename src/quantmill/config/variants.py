"""The keys of an entry in `variants`, and which methods take them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from quantmill.config import gguf_types
from quantmill.config.fields import CacheType, Count, Location, Text, Texts, Tokens, as_list, listed
from quantmill.config.sizes import parse_bytes
from quantmill.errors import suggestion
from quantmill.schema import Strict

STOCK, TUNED, EXISTING = "stock", "tuned", "existing"
GGUF, SAFETENSORS = "gguf", "safetensors"
MOST_VARIANTS = 1000
SINQ_METHODS = ("sinq", "asinq")
FOLDED_METHODS = ("awq", *SINQ_METHODS)

_TARGETS = {TUNED: ["match", "bpw", "size", "fit"], "adaptive": ["bpw", "size", "kld"]}
_BITS = {"rtn": [2, 3, 4, 8], "gptq": [4, 8], "awq": [4, 8], **{name: [2, 3, 4, 5, 6, 8] for name in SINQ_METHODS}}
_GROUPED = ["group_size", "keep", "max_memory"]
_KEYS = {
    STOCK: ["type", "raise_unreached"],
    TUNED: [*_TARGETS[TUNED], "keep", "fold", "max_memory"],
    "int8": ["granularity", "symmetric", "range", "activations", "keep", "max_memory"],
    "fp8": ["granularity", "activations", "keep", "max_memory"],
    "rtn": ["bits", "symmetric", "range", *_GROUPED],
    **{name: ["bits", "symmetric", *_GROUPED] for name in ("gptq", "awq")},
    "adaptive": [*_TARGETS["adaptive"], *_GROUPED],
    **{name: ["bits", "tiling", *_GROUPED] for name in SINQ_METHODS},
    EXISTING: ["source", "model"],
}
_FOLDED_KEYS = ["bits", "type", "raise_unreached", "max_memory"]
METHODS = list(_KEYS)


def _check_methods(methods: list[str]) -> list[str]:
    for method in methods:
        if method.lower() not in METHODS:
            raise ValueError(f'"{method}" is not a method; {suggestion(method, METHODS)}')
    return [method.lower() for method in methods]


def _as_size(value: Any) -> str:
    parse_bytes(value)
    return str(value).strip()


def _as_keep(value: Any) -> Any:
    """A pattern without a type keeps its tensors unquantized."""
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
    """YAML reads `4090` as a number."""
    return str(value) if type(value) is int else value


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _as_group(value: Any) -> Any:
    if _lowered(value) != "auto" and not (type(value) is int and value > 0 and value % 16 == 0):
        raise ValueError(f"{value} is not a group size; give auto, or a multiple of 16 such as 128")
    return _lowered(value)


Bits = Annotated[float, Field(gt=0, le=32)]
Size = Annotated[str, BeforeValidator(_as_size, json_schema_input_type=str | int)]
Devices = Annotated[Text, BeforeValidator(_as_devices, json_schema_input_type=str | int)]
Nats = Annotated[float, Field(gt=0)]
Group = Annotated[Any, BeforeValidator(_as_group, json_schema_input_type=int | Literal["auto"])]
Format = Annotated[Literal["gguf", "safetensors"], BeforeValidator(_lowered)]
Granularity = Annotated[Literal["channel", "tensor"], BeforeValidator(_lowered)]
Range = Annotated[Literal["minmax", "percentile", "mse"], BeforeValidator(_lowered)]
Tiling = Annotated[Literal["1d", "2d"], BeforeValidator(_lowered)]
Kept = Annotated[
    dict[Text, Annotated[str, AfterValidator(_check_tensor_type)] | None],
    BeforeValidator(_as_keep, json_schema_input_type=str | list[str] | dict[str, str | None]),
]


class FitTarget(Strict):
    gpu: Devices = Field(description="A device, or several, as in `2x RTX 3090` or `RTX 5090 + RTX 4090`.")
    context: Tokens = Field(description="Tokens of each sequence, such as `8192` or `32k`.")
    sequences: Count = Field(1, description="Sequences that are served at once.")
    cache_type: CacheType = Field("f16", description="The type of the KV cache, such as `q8_0`.")


class VariantEntry(Strict):
    method: Annotated[Texts, AfterValidator(_check_methods)] = Field(
        min_length=1, description=f"One or more of {', '.join(METHODS)}."
    )
    format: Annotated[list[Format], listed(Format)] = Field(
        [], description="`gguf` or `safetensors`. Only awq, sinq and asinq have the choice."
    )
    type: Texts = Field([], description="For `stock` and `format: gguf`: any type that llama-quantize offers.")
    match: Texts = Field([], description="For `tuned`: be no larger than the stock file of this type.")
    bpw: Annotated[list[Bits], listed(Bits)] = Field(
        [], description="For `tuned` and `adaptive`: at most this many bits per weight."
    )
    size: Annotated[list[Size], listed(Size)] = Field(
        [], description="For `tuned` and `adaptive`: at most this size, such as `200MB` or `22.5GiB`."
    )
    fit: Annotated[list[FitTarget], listed(FitTarget)] = Field(
        [], description="For `tuned`: the best file that fits a card with a context."
    )
    kld: Annotated[list[Nats], listed(Nats)] = Field(
        [], description="For `adaptive`: the smallest variant whose predicted KLD is at most this."
    )
    bits: Annotated[list[Count], listed(Count)] = Field(
        [], description="For `rtn`, `gptq`, `awq`, `sinq` and `asinq`: the bits of each weight. Default: 4."
    )
    group_size: Annotated[list[Group], listed(Group)] = Field(
        [], description="The weights of a row that share a scale. Default: `auto`."
    )
    granularity: Annotated[list[Granularity], listed(Granularity)] = Field(
        [], description="For `int8` and `fp8`: a scale for each `channel` (the default) or each `tensor`."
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
        [], description="Quantize activations too. Default: `false` for `int8`, `true` for `fp8`."
    )
    tiling: Annotated[list[Tiling], listed(Tiling)] = Field(
        [], description="For `sinq` and `asinq`: balance strips of columns (`1d`, the default) or squares (`2d`)."
    )
    keep: Kept = Field(
        {},
        description="Patterns of tensors to leave unquantized or, for `tuned`, patterns with types. "
        "Default: `lm_head`; none for `tuned`.",
    )
    fold: bool = Field(True, description="For `tuned`: move scales between neighbouring tensors. LoRA needs `false`.")
    raise_unreached: bool = Field(
        True, description="For `stock` and `format: gguf`: give 4 bits to tensors with experts that calibration missed."
    )
    max_memory: Size | None = Field(
        None, description="For all but `stock`: the most memory to use, on the GPU if there is one."
    )
    source: Annotated[list[Location], listed(Location)] = Field(
        [], description="For `existing`: a GGUF or its first shard, as a path, a Hub URL or `id/file.gguf`."
    )
    model: Text | None = Field(
        None, description="For `existing`: the name of the model that it is a variant of. Default: the only one."
    )
    calibration: Texts = Field([], description="A corpus to use in place of the top-level `calibration`.")
    name: Text | None = Field(
        None,
        description="The row's name. It may hold `{method}`, `{type}`, `{target}`, `{bits}` and `{calibration}`. "
        "Default: as in `Q4_K_M`, `tuned-Q4_K_M` or `gptq-4bit-g64`, with `-{calibration}` on another corpus.",
    )

    def kinds(self) -> list[tuple[str, str]]:
        """Each method with each format."""
        usual = {STOCK: [GGUF], TUNED: [GGUF], EXISTING: [GGUF]}
        return [(method, form) for method in self.method for form in self.format or usual.get(method, [SAFETENSORS])]

    def given(self, method: str, form: str) -> dict[str, Any]:
        """The keys that are set, of those that this method takes."""
        return {key: getattr(self, key) for key in _keys(method, form) if self._is_set(key)}

    def _is_set(self, key: str) -> bool:
        return bool(getattr(self, key) != VariantEntry.model_fields[key].default)

    @model_validator(mode="after")
    def _keys_suit_methods(self) -> Self:
        if len(self.method) * len(self.format or [1]) > MOST_VARIANTS:
            raise ValueError(f"its lists give more than the limit of {MOST_VARIANTS} variants; shorten them")
        for method, form in self.kinds():
            _check_format(method, form)
        taken = {key for kind in self.kinds() for key in _keys(*kind)}
        for key in VariantEntry.model_fields:
            if (takers := [name for name in METHODS if key in _KEYS[name]]) and self._is_set(key) and key not in taken:
                fix = "write `match` for the size of a stock type" if key == "type" and TUNED in self.method else ""
                where = " in safetensors" * bool(set(takers) & set(self.method))
                methods = ", ".join(takers) + (" methods" if takers[1:] else " method")
                raise ValueError(f"{key} applies only to the {methods}{where}; {fix or 'remove it'}")
        if STOCK in self.method and not self.type:
            raise ValueError("a stock variant needs a type; add one, such as `type: Q4_K_M`")
        if EXISTING in self.method and not (self.source and all(".gguf" in source for source in self.source)):
            raise ValueError("an existing variant needs a GGUF; name one, such as `source: org/repo/file.gguf`")
        for method, form in self.kinds():
            given, targets = self.given(method, form), _TARGETS.get(method)
            if targets and len(given.keys() & targets) != 1:
                example = "match: Q4_K_M" if method == TUNED else "bpw: 6"
                raise ValueError(
                    f"{'a' if method == TUNED else 'an'} {method} variant needs exactly one of "
                    f"{', '.join(targets[:-1])} and {targets[-1]}, such as `{example}`"
                )
            if given.keys() >= {"bits", "type"}:
                raise ValueError("bits and type both choose the GGUF type; remove one")
            for bits in set(given.get("bits", ())) - set(_BITS.get(method, ())):
                raise ValueError(f"{method} has no {bits}-bit form; choose from {', '.join(map(str, _BITS[method]))}")
            if form == SAFETENSORS and any(self.keep.values()):
                raise ValueError(f"{method} cannot keep a tensor at another type; give `keep` a list of patterns")
        return self


def _keys(method: str, form: str) -> list[str]:
    return _FOLDED_KEYS if form == GGUF and method in FOLDED_METHODS else _KEYS[method]


def _check_format(method: str, form: str) -> None:
    if form == SAFETENSORS and method in (STOCK, TUNED):
        raise ValueError(f"{method} makes llama.cpp's block types, which only a GGUF holds; for safetensors use gptq")
    if form == SAFETENSORS and method == EXISTING:
        raise ValueError(f"{method} takes only GGUF files; remove `format`")
    if form == GGUF and method not in (STOCK, TUNED, EXISTING, *FOLDED_METHODS):
        raise ValueError(
            f"{method} rounds to levels that no GGUF type holds, and rounding again would lose them; "
            f"for a GGUF use {TUNED}, {', '.join(FOLDED_METHODS)}"
        )
