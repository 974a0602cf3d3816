"""The variants that a config's entries expand to, with their names."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from quantmill.config.models import Config
from quantmill.config.sizes import parse_bytes
from quantmill.config.variants import EXISTING, GGUF, MOST_VARIANTS, STOCK, TUNED, FitTarget, VariantEntry
from quantmill.errors import QuantmillError
from quantmill.schema import Strict

_TYPES_BY_BITS = {2: "Q2_K", 3: "Q3_K_M", 4: "Q4_K_M", 5: "Q5_K_M", 6: "Q6_K", 8: "Q8_0"}
_CALIBRATED = (STOCK, TUNED, "gptq", "awq", "asinq", "adaptive")
_USUAL: dict[str, dict[str, Any]] = {
    "int8": {"bits": 8, "granularity": "channel", "range": "minmax"},
    "fp8": {"bits": 8, "granularity": "channel", "range": "minmax", "activations": True},
    "rtn": {"range": "minmax"},
    "sinq": {"symmetric": False, "range": "minmax"},
    "asinq": {"symmetric": False},
}

Choice = tuple[str, str, dict[str, Any]]  # the default name, the word for its type or target, and the fields


class Target(Strict):
    """One of the four."""

    match: str | None = None
    bpw: float | None = None
    size_bytes: int | None = None
    fit: FitTarget | None = None

    @property
    def label(self) -> str:
        if self.match:
            return f"the size of {self.match}"
        if self.fit:
            return f"the room on {self.fit.gpu} at {self.fit.context} tokens"
        return f"{self.bpw:g} bpw" if self.bpw else f"{self.size_bytes} bytes"


class Keep(Strict):
    pattern: str
    type: str | None  # None for that of the reference


class Scheme(Strict):
    """How a safetensors variant is quantized."""

    method: str
    bits: int = 4
    group_size: int | None = None  # None for `auto`
    granularity: str = "group"
    symmetric: bool = True
    range: str = "mse"
    activations: bool = False
    tiling: str = "1d"
    keep: list[str] = ["lm_head"]
    bpw: float | None = None  # one of these three for an adaptive variant
    size_bytes: int | None = None
    kld: float | None = None


class Variant(Strict):
    name: str
    method: str
    type: str | None  # that llama-quantize is to make
    calibration: str | None  # None for a method that needs no text
    entry: int  # its index in `variants`, for messages
    target: Target | None = None  # of a tuned variant, like the rest
    keep: list[Keep] = []
    fold: bool = True
    raise_unreached: bool = True
    max_memory_bytes: int | None = None
    scheme: Scheme | None = None
    source: str | None = None  # these two of an existing file
    model: str | None = None

    @property
    def recipe(self) -> str | None:
        """The type of llama-quantize's that the variant is, or is sized by."""
        return self.target.match if self.target else self.type


def variants(config: Config) -> list[Variant]:
    expanded = (
        variant
        for index, entry in enumerate(config.variants)
        for method, form in entry.kinds()
        for variant in _expanded(entry, index, method, form, config.calibration)
    )
    if len(found := list(itertools.islice(expanded, MOST_VARIANTS + 1))) > MOST_VARIANTS:
        raise QuantmillError(
            f"variants[{found[-1].entry}]: the lists give more than the limit of {MOST_VARIANTS} variants; shorten them"
        )
    return found


def _expanded(entry: VariantEntry, index: int, method: str, form: str, usual: str) -> Iterator[Variant]:
    limit = entry.given(method, form).get("max_memory")
    shared: dict[str, Any] = {"method": method, "entry": index, "type": None}
    shared["max_memory_bytes"] = limit and parse_bytes(limit)
    choose = {TUNED: _tuned, EXISTING: _existing}.get(method, _typed if form == GGUF else _schemes)
    for default, word, fields in choose(entry, method):
        scheme = fields.get("scheme")
        calibrated = method in _CALIBRATED or (method == "int8" and scheme and scheme.activations)
        for calibration in entry.calibration or [usual] if calibrated else [""]:
            name = entry.name or default + f"-{calibration}" * (calibration not in ("", usual))
            words = {"method": method, "type": word, "target": word, "calibration": calibration}
            for key, value in (words | {"bits": str(scheme.bits) if scheme else word}).items():
                name = name.replace(f"{{{key}}}", value)
            yield Variant(name=unicodedata.normalize("NFC", name), calibration=calibration or None, **shared | fields)


def _typed(entry: VariantEntry, method: str) -> Iterator[Choice]:
    for kind in [kind.upper() for kind in entry.type] or [_TYPES_BY_BITS[bits] for bits in entry.bits or [4]]:
        yield (
            kind if method == STOCK else f"{method}-{kind}",
            kind,
            {"type": kind, "raise_unreached": entry.raise_unreached},
        )


def _existing(entry: VariantEntry, method: str) -> Iterator[Choice]:
    for source in entry.source:
        stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf(@.*)?$", "", source).rpartition("/")[2]
        word = re.sub(r"[^\w.+-]+", "-", stem)[-60:].strip(".")
        yield f"{method}-{word}", word, {"source": source, "model": entry.model}


def _tuned(entry: VariantEntry, method: str) -> Iterator[Choice]:
    targets = [
        *((kind.upper(), Target(match=kind.upper())) for kind in entry.match),
        *((f"{bits:g}bpw", Target(bpw=bits)) for bits in entry.bpw),
        *(("".join(size.split()), Target(size_bytes=parse_bytes(size))) for size in entry.size),
        *((_fit_word(fit), Target(fit=fit)) for fit in entry.fit),
    ]
    keep = [Keep(pattern=pattern, type=kind) for pattern, kind in entry.keep.items()]
    for word, target in targets:
        yield f"{method}-{word}", word, {"target": target, "keep": keep, "fold": entry.fold}


def _schemes(entry: VariantEntry, method: str) -> Iterator[Choice]:
    """A name has each setting that is not the method's usual one."""
    usual = Scheme(method=method, **_USUAL.get(method, {})).model_dump()
    lists = {key: values for key, values in entry.given(method, "").items() if isinstance(values, list)}
    for values in itertools.product(*lists.values()):
        chosen = {key: value for key, value in zip(lists, values, strict=True) if value not in ("auto", None)}
        words = [f"{chosen.get('bits', 4)}bit"] * (method not in ("int8", "fp8", "adaptive"))
        words += [_word(key, value) for key, value in chosen.items() if key != "bits" and value != usual.get(key)]
        if "size" in chosen:
            chosen["size_bytes"] = parse_bytes(chosen.pop("size"))
        if "keep" in entry.model_fields_set:
            chosen["keep"] = list(entry.keep)
        yield "-".join([method, *words]), "-".join(words), {"scheme": Scheme(**usual | chosen)}


def _word(key: str, value: Any) -> str:
    forms = {"group_size": "g{}", "symmetric": "asym", "bpw": "{:g}bpw", "kld": "kld{:g}"}
    return (
        (forms | {"activations": "a8" if value else "a16"})
        .get(key, "{}")
        .format("".join(value.split()) if key == "size" else value)
    )


def _fit_word(fit: FitTarget) -> str:
    context = f"{fit.context // 1024}k" if fit.context % 1024 == 0 else str(fit.context)
    parts = [re.sub(r"[^\w.+-]", "", fit.gpu.replace(",", "+")), context + f"x{fit.sequences}" * (fit.sequences > 1)]
    return "-".join(parts + [fit.cache_type] * (fit.cache_type != "f16"))
